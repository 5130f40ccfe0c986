#include "lib/channel/stored_version.h"

#include "formats/io/sha256.h"
#include "lib/open/model_files.h"

namespace pt2kit {

void StoredVersion::add_object(const StoredObject& object) {
  const std::string key = key_below(kObjectsFolder, object.name);
  parts_.emplace_back(key, object.size);
  if (object.size <= kHashedBlockBytes) pieces_.push_back({key, object.size, 0, object.size, object.sha256});
}

void StoredVersion::add_delta(const Channel& channel, const StoredObject& delta) {
  if (delta.part_bytes > 0) add_object(delta);
  for (const StoredObject& part : channel.packed_deltas_of(delta)) add_object(part);
}

void StoredVersion::add_record(const LogEntry& entry) {
  const std::string key = key_of_record<LogEntry>(entry.number);
  parts_.emplace_back(key, entry.text.size());
  pieces_.push_back({key, entry.text.size(), 0, entry.text.size(), sha256_of(as_bytes(entry.text))});
}

void StoredVersion::move_to(Channel& channel, const LogEntry& entry) {
  if (entry_id_ == channel.entry_id_of(entry)) return;
  const Origin origin = origin_of(channel, entry, entry.snapshot ? PruneRecord() : channel.newest_prune());
  files_ = origin.files_of(channel, entry);
  parts_.clear();
  pieces_.clear();
  add_object(origin.manifest);
  if (entry.files && entry.files_at != origin.base->files_at) add_object(*entry.files);
  for (const Snapshot::Member* const object : files_.objects()) {
    const Snapshot::Member& file = *object;
    const std::string key = key_below(kObjectsFolder, file.object);
    parts_.emplace_back(key, file.size);
    for (uint64_t at = 0; at < file.size; at += kHashedBlockBytes) {
      pieces_.push_back({key, file.size, at, std::min(kHashedBlockBytes, file.size - at),
                         file.blocks.substr(at / kHashedBlockBytes * kDigestLetters, kDigestLetters)});
    }
  }
  // The entry's own record is left out, because the next commit mends the newest record from the hint.
  if (origin.base != &entry) add_record(*origin.base);
  for (const Link& link : origin.route) {
    if (link.entry != &entry) add_record(*link.entry);
    if (const std::optional<StoredObject>& delta = link.entry->delta) add_delta(channel, *delta);
  }
  entry_id_ = channel.entry_id_of(entry);
  last_ = entry;
  has_read_files_ = false;
}

void StoredVersion::advance(const Channel& channel, const LogEntry& entry, const std::vector<StoredObject>& parts) {
  if (entry.parent != last_.hash || entry.snapshot || entry.files_at != last_.files_at) return;
  add_record(last_);
  if (entry.delta) add_object(*entry.delta);
  for (const StoredObject& part : parts) add_object(part);
  entry_id_ = channel.entry_id_of(entry);
  last_ = entry;
}

void StoredVersion::take_files(Snapshot files) {
  files_ = std::move(files);
  entry_id_.clear();
  last_ = {};
}

void StoredVersion::check_all_present(const Channel& channel) const {
  channel.for_each(parts_.size(), [&](size_t i) { channel.check_present(parts_[i].first, parts_[i].second); });
}

void StoredVersion::keep_small_files(const Channel& channel) {
  constexpr uint64_t kLargestKept = uint64_t{64} << 20;
  std::erase_if(kept_, [&](const auto& item) {
    const Snapshot::Member* const file = files_.find(item.first);
    return file == nullptr || !file->has_content_of(item.second.first);
  });
  std::optional<std::string> damage;
  for (const Snapshot::Member& file : files_.files) {
    if (file.name.empty() || holds_weights(file.name) || file.size > kLargestKept || kept_.contains(file.name))
      continue;
    const auto keep = [&] {
      kept_[file.name] = {file, memory_bytes(file.name, file.open(channel, file.name)->read_all(kLargestKept))};
    };
    if (std::optional<std::string> found = damage_in(keep)) damage = std::move(found);
  }
  if (damage) fail_damaged("{}", *damage);
  has_read_files_ = true;
}

void StoredVersion::check_hashes(const Channel& channel, size_t most_pieces) {
  std::vector<const Piece*> chosen;
  for (uint64_t bytes = 0; bytes < kHashedBlockBytes && chosen.size() < std::min(most_pieces, pieces_.size());)
    bytes += chosen.emplace_back(&pieces_[next_piece_++ % pieces_.size()])->size;
  for (const Piece* piece : chosen) {
    const Bytes file = channel.open_file(piece->key, piece->file_size);
    if (sha256_of(*slice(file, piece->offset, piece->size)) != piece->sha256)
      fail_damaged("{} is damaged: its bytes do not match their SHA-256", file->name());
  }
}

void StoredVersion::check_some(const Channel& channel) {
  if (!has_read_files_) keep_small_files(channel);
  // A request to a store takes a thousand times as long as a look into a folder.
  constexpr unsigned kRemoteChecks = 8;
  const bool is_remote = channel.store().is_remote();
  const size_t count = std::min<size_t>(is_remote ? kRemoteChecks : 256, parts_.size());
  const size_t first = std::exchange(next_part_, next_part_ + count);
  Job({.threads = is_remote ? kRemoteChecks : 1}).for_each(count, [&](size_t i) {
    const auto& [key, size] = parts_[(first + i) % parts_.size()];
    channel.check_present(key, size);
  });
  check_hashes(channel, is_remote ? 1 : 32);
}

std::optional<TargetFolder> StoredVersion::folder(const Channel& channel, const Target& weights) const {
  if (!weights.is_checkpoint) return std::nullopt;
  TargetFolder folder;
  for (const Snapshot::Member& file : files_.files) {
    folder.names.push_back(file.name);
    if (file.name.ends_with(".safetensors") || file.name.ends_with(".safetensors.index.json"))
      folder.weight_files.insert(file.name);
  }
  folder.has_same = [this](const std::string& name, const ByteSource& content) {
    const Snapshot::Member* const own = files_.find(name);
    return own != nullptr && own->size == content.size() &&
           own->has_content_of(Snapshot::Member::of(name, content, Job({.threads = 1})));
  };
  folder.open = [this, &channel](const std::string& name) -> Bytes {
    if (kept_.contains(name)) return kept_.at(name).second;
    const Snapshot::Member* const own = files_.find(name);
    return own == nullptr ? nullptr : own->open(channel, name);
  };
  return folder;
}

std::map<std::string, Bytes> StoredVersion::kept_files() const {
  std::map<std::string, Bytes> files;
  for (const auto& [name, file] : kept_) files.emplace(name, file.second);
  return files;
}

}  // namespace pt2kit
