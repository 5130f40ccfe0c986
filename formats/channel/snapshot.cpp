#include "formats/channel/snapshot.h"

#include <algorithm>
#include <set>
#include "formats/checkpoint/version_file.h"
#include "formats/io/buffer.h"
#include "formats/io/sha256.h"
#include "formats/packed/chunk_codec.h"
#include "formats/support/fail.h"
#include "formats/support/limits.h"
#include "formats/support/per_thread.h"
#include "formats/support/text.h"

namespace pt2kit {
namespace {

constexpr uint64_t kHashedPageBytes = 4096;

uint64_t page_table_bytes(uint64_t file_bytes) { return divide_up(file_bytes, kHashedPageBytes) * sizeof(uint64_t); }

/// The entries of the page table for some pages that begin at `offset`. Each page's hash is mixed with its block's, so
/// that the table of another snapshot never fits.
std::string page_hashes(ConstByteSpan pages, uint64_t offset, std::string_view blocks) {
  std::string table;
  for (uint64_t done = 0; done < pages.size(); done += kHashedPageBytes) {
    const std::string_view block = blocks.substr((offset + done) / kHashedBlockBytes * kDigestLetters, kDigestLetters);
    append(table,
           hash_of(pages.subspan(done, std::min(kHashedPageBytes, pages.size() - done))) ^ hash_of(as_bytes(block)));
  }
  return table;
}

/// Serves small reads from single pages. Any other read, and any page that fails its hash, goes to `by_blocks`.
class PagedBytes final : public ByteSource {
 public:
  PagedBytes(Bytes by_blocks, Bytes object, Bytes table, std::string blocks)
      : ByteSource(by_blocks->name(), by_blocks->size()),
        by_blocks_(std::move(by_blocks)),
        object_(std::move(object)),
        table_(std::move(table)),
        blocks_(std::move(blocks)) {}

 private:
  /// A publisher reads each run of values twice, and a reader of small tensors reads each page many times.
  struct LastPages {
    uint64_t serial = 0;
    uint64_t begin = 0;
    std::string bytes;
  };

  void read_within(uint64_t offset, ByteSpan out) const override {
    constexpr uint64_t kLargestPagedRead = 32 << 10;
    if (out.size() >= kLargestPagedRead) return by_blocks_->read(offset, out);
    auto& last = per_thread<LastPages>();
    if (last.serial != serial_ || offset < last.begin || offset + out.size() > last.begin + last.bytes.size()) {
      const uint64_t begin = offset / kHashedPageBytes * kHashedPageBytes;
      std::string pages =
          object_->read_string(begin, std::min(round_up(offset + out.size(), kHashedPageBytes), size()) - begin);
      const std::string found = page_hashes(as_bytes(pages), begin, blocks_);
      if (found != table_->read_string(page_table_bytes(begin), found.size())) return by_blocks_->read(offset, out);
      last = {serial_, begin, std::move(pages)};
    }
    std::memcpy(out.data(), last.bytes.data() + (offset - last.begin), out.size());
  }

  static inline std::atomic<uint64_t> made = 0;

  Bytes by_blocks_;
  Bytes object_;
  Bytes table_;
  std::string blocks_;
  uint64_t serial_ = ++made;
};

/// Checks each block against its SHA-256. Every read must be of whole blocks.
class CheckedBytes final : public ByteSource {
 public:
  CheckedBytes(std::string name, Bytes object, std::string blocks)
      : ByteSource(std::move(name), object->size()), object_(std::move(object)), blocks_(std::move(blocks)) {}

 private:
  void read_within(uint64_t offset, ByteSpan out) const override {
    object_->read(offset, out);
    for (uint64_t done = 0; done < out.size(); done += kHashedBlockBytes) {
      const std::string found = sha256_of(out.subspan(done, std::min(kHashedBlockBytes, out.size() - done)));
      if (blocks_.compare((offset + done) / kHashedBlockBytes * kDigestLetters, kDigestLetters, found) != 0)
        fail_damaged("{} is damaged: its bytes from {} on do not match their SHA-256", object_->name(), offset + done);
    }
  }

  Bytes object_;
  std::string blocks_;
};

class SnapshotTree final : public FileTree {
 public:
  SnapshotTree(std::shared_ptr<const Channel> channel, Snapshot snapshot, std::string root)
      : channel_(std::move(channel)),
        snapshot_(std::move(snapshot)),
        root_(std::move(root)),
        opened_(snapshot_.files.size()) {
    for (const Snapshot::Member& file : snapshot_.files) index_.emplace(file.name, index_.size());
  }

  Kind kind_of(const std::string& name) override {
    if (index_.contains(name)) return Kind::file;
    const auto below = index_.lower_bound(name + "/");
    return name.empty() || (below != index_.end() && below->first.starts_with(name + "/")) ? Kind::folder
                                                                                           : Kind::absent;
  }

  Bytes open(const std::string& name) override {
    if (!index_.contains(name)) fail_damaged("{} has no file {}", root_, printable(name));
    Bytes& bytes = opened_[index_.at(name)];
    return bytes ? bytes : bytes = snapshot_.files[index_.at(name)].open(*channel_, key_below(root_, name));
  }

  std::vector<std::string> list(const std::string& folder) override {
    const std::string prefix = folder.empty() ? "" : folder + "/";
    std::set<std::string> names;
    for (auto file = index_.lower_bound(prefix); file != index_.end() && file->first.starts_with(prefix); ++file)
      names.insert(file->first.substr(prefix.size(), file->first.find('/', prefix.size()) - prefix.size()));
    return {names.begin(), names.end()};
  }

 private:
  std::shared_ptr<const Channel> channel_;
  Snapshot snapshot_;
  std::string root_;
  std::map<std::string, size_t> index_;
  std::vector<Bytes> opened_;
};

/// `streams` is the number of objects that are read side by side.
Bytes open_member_object(const Channel& channel, const Snapshot::Member& member, std::string shown_name,
                         unsigned streams) {
  const Bytes stored = channel.open_object(member.object, member.size);
  Bytes by_blocks =
      channel.transfers().cached(std::make_shared<CheckedBytes>(std::move(shown_name), stored, member.blocks),
                                 kHashedBlockBytes, channel.store().is_remote(), streams);
  // A request to a remote store costs as much as a whole block does.
  if (!member.has_pages || channel.store().is_remote()) return by_blocks;
  const uint64_t table_bytes = page_table_bytes(member.size);
  Bytes table = channel.store().open(channel.key_of(key_below(kObjectsFolder, member.pages_object())), table_bytes);
  if (!table || table->size() != table_bytes) return by_blocks;
  return std::make_shared<PagedBytes>(std::move(by_blocks), stored, std::move(table), member.blocks);
}

Snapshot::Member read_member(const Json& json, std::string name, std::string object) {
  Snapshot::Member member{std::move(name), count_at(json, "size"), to_text(json.at("blocks")),
                          member_or_null(json, "pages") == true, std::move(object)};
  if (member.blocks.size() != divide_up(member.size, kHashedBlockBytes) * kDigestLetters)
    fail_damaged("the hashes of '{}' do not cover its size", printable(member.name));
  return member;
}

Json member_json(const char* key, const std::string& name, const Snapshot::Member& member) {
  Json json = {{key, name}, {"size", member.size}, {"blocks", member.blocks}};
  if (member.has_pages) json["pages"] = true;
  return json;
}

std::shared_ptr<const Snapshot::Assembly> read_assembly(const Json& tensors,
                                                        const std::shared_ptr<std::vector<Snapshot::Member>>& parts) {
  if (tensors.is_null()) return nullptr;
  std::vector<uint64_t> sizes;
  for (const Snapshot::Member& part : *parts) sizes.push_back(part.size);
  Snapshot::Assembly assembly{{}, parts};
  for (const Json& tensor : to_array(tensors)) assembly.tensors.push_back(AssembledTensor::read(tensor, sizes));
  return std::make_shared<const Snapshot::Assembly>(std::move(assembly));
}

}  // namespace

bool is_snapshot_name(const std::string& name) {
  const std::vector<std::string_view> parts = split(name, '/');
  return stays_inside(name) && name.size() <= limits::kNameBytes &&
         std::ranges::none_of(parts, [](std::string_view part) {
           return part.empty() || part == "." || part == ".git" ||
                  matches_any({".pt2kit-*", kChannelMarkerKey}, std::string(part)) || is_own_file(std::string(part));
         });
}

Snapshot::Member Snapshot::Member::of(std::string name, const ByteSource& content, const Job& job,
                                      const OutputFile* pages) {
  Member member{std::move(name), content.size(),
                std::string(divide_up(content.size(), kHashedBlockBytes) * kDigestLetters, ' '), pages != nullptr};
  job.for_each(member.blocks.size() / kDigestLetters, [&](size_t index) {
    const Buffer block(std::min(kHashedBlockBytes, content.size() - index * kHashedBlockBytes));
    content.read(index * kHashedBlockBytes, block.span());
    const std::string digest = sha256_of(block.span());
    digest.copy(member.blocks.data() + index * kDigestLetters, kDigestLetters);
    if (pages != nullptr)
      pages->write(page_table_bytes(index * kHashedBlockBytes), as_bytes(page_hashes(block.span(), 0, digest)));
  });
  return member;
}

Snapshot::Member Snapshot::Member::part_from(const Json& json) {
  return read_member(json, object_name_in(json), object_name_in(json));
}

Json Snapshot::Member::json_as_part() const { return member_json("object", object, *this); }

uint64_t Snapshot::Member::file_size() const {
  uint64_t total = size;
  for (size_t i = 0; assembly && i < assembly->tensors.size(); ++i) total += assembly->tensors[i].size();
  return total;
}

Snapshot Snapshot::read(const Channel& channel, const StoredObject& manifest) {
  const Json document = channel.read_document(manifest);
  return reading_json(channel.name_of_file(key_below(kObjectsFolder, manifest.name)), [&] {
    const auto parts = std::make_shared<std::vector<Member>>();
    for (const Json& json : member_or_null(document, "parts")) parts->push_back(Member::part_from(json));
    Snapshot snapshot;
    std::set<std::string> names;
    const Json::array_t& files = to_array(document.at("files"));
    for (const Json& json : files) {
      Member& file = snapshot.files.emplace_back(
          read_member(json, to_text(json.at("name")), fmt::format("{}.{}", manifest.name, snapshot.files.size())));
      const bool is_archive = file.name.empty() && files.size() == 1;
      if ((!is_archive && !is_snapshot_name(file.name)) || !names.insert(file.name).second)
        fail_damaged("'{}' is not a name that a file of a snapshot may have", printable(file.name));
      file.assembly = read_assembly(member_or_null(json, "tensors"), parts);
    }
    for (const Json& name : member_or_null(document, "removed")) snapshot.removed.insert(to_text(name));
    return snapshot;
  });
}

std::string Snapshot::manifest_text() const {
  Json list = Json::array();
  for (const Member& file : files) {
    list.push_back(member_json("name", file.name, file));
    if (!file.assembly) continue;
    Json& tensors = list.back()["tensors"] = Json::array();
    for (const AssembledTensor& tensor : file.assembly->tensors) tensors.push_back(tensor.json());
  }
  Json document = {{"files", std::move(list)}};
  for (const Member& part : parts()) document["parts"].push_back(part.json_as_part());
  if (!removed.empty()) document["removed"] = removed;
  return dump_json(document) + "\n";
}

void Snapshot::overlay(const Snapshot& changes) {
  if (find("") != nullptr || changes.find("") != nullptr) fail_damaged("an archive's version has other files");
  std::erase_if(files, [&](const Member& file) {
    return changes.removed.contains(file.name) || changes.find(file.name) != nullptr;
  });
  files.insert(files.end(), changes.files.begin(), changes.files.end());
}

const Snapshot::Member* Snapshot::find(const std::string& name) const {
  const auto found = std::ranges::find(files, name, &Member::name);
  return found == files.end() ? nullptr : &*found;
}

std::span<const Snapshot::Member> Snapshot::parts() const {
  const auto file = std::ranges::find_if(files, [](const Member& one) { return one.assembly != nullptr; });
  return file == files.end() ? std::span<const Member>() : *file->assembly->parts;
}

std::vector<const Snapshot::Member*> Snapshot::objects() const {
  std::vector<const Member*> all;
  for (const std::span<const Member> list : {std::span(files), parts()}) {
    for (const Member& member : list) all.push_back(&member);
  }
  return all;
}

uint64_t Snapshot::bytes() const {
  uint64_t total = 0;
  for (const Member& file : files) total += file.file_size();
  return total;
}

void Snapshot::check(const Channel& channel, Job& job) const {
  constexpr uint64_t kPieceBytes = 4 * kHashedBlockBytes;
  job.expect(bytes());
  for (const Member* const object : objects()) {
    const Member& member = *object;
    const CheckedBytes file({}, channel.open_object(member.object, member.size), member.blocks);
    const Bytes table =
        member.has_pages ? channel.open_object(member.pages_object(), page_table_bytes(file.size())) : nullptr;
    channel.for_each(divide_up(file.size(), kPieceBytes), [&](size_t piece) {
      const Buffer content(std::min(kPieceBytes, file.size() - piece * kPieceBytes));
      file.read(piece * kPieceBytes, content.span());
      const std::string pages = table ? page_hashes(content.span(), piece * kPieceBytes, member.blocks) : "";
      if (table && pages != table->read_string(page_table_bytes(piece * kPieceBytes), pages.size()))
        fail_damaged("{} is damaged: it does not hold the hashes of the snapshot's pages", table->name());
      job.advance(content.size());
    });
  }
}

Bytes Snapshot::Member::open(const Channel& channel, std::string shown_name) const {
  Bytes own = open_member_object(channel, *this, std::move(shown_name), 1);
  if (!assembly) return own;
  std::vector<Bytes> parts(assembly->parts->size());
  for (const AssembledTensor& tensor : assembly->tensors) {
    for (const AssembledTensor::Slice& slice : tensor.slices) {
      if (!parts[slice.part])
        parts[slice.part] = open_member_object(channel, (*assembly->parts)[slice.part], own->name(),
                                               static_cast<unsigned>(parts.size()));
    }
  }
  return assembled_bytes(std::move(own), assembly->tensors, parts);
}

std::shared_ptr<FileTree> tree_of(std::shared_ptr<const Channel> channel, Snapshot snapshot, std::string root) {
  return std::make_shared<SnapshotTree>(std::move(channel), std::move(snapshot), std::move(root));
}

}  // namespace pt2kit
