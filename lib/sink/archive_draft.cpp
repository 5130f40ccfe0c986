#include "lib/sink/archive_draft.h"

#include "formats/pt2/notes.h"
#include "formats/support/fail.h"
#include "formats/support/text.h"
#include "formats/zip/zip_writer.h"

namespace pt2kit {

ArchiveDraft::ArchiveDraft(const Archive& archive, StorageEdits edits, ChangeReport& report)
    : top(archive.container.top), notes(archive.notes), archive_(archive), edits_(std::move(edits)) {
  std::map<size_t, std::vector<size_t>> edited;
  for (const auto& [storage, unused] : edits_) {
    if (archive.storages[storage].bytes->size() > 0) edited[archive.storages[storage].entry].push_back(storage);
  }
  for (size_t i = 0; i < archive.container.entries.size(); ++i) {
    const Entry& entry = archive.container.entries[i];
    put_run(entry.name,
            edited.contains(i) ? edited_entry(i, edited[i]) : PartRun{{part_of(entry.bytes)}, 0, entry.crc});
  }
  if (const auto& dropped = archive.container.dropped; !dropped.empty()) {
    constexpr size_t kMostShown = 5;
    const std::vector<std::string> shown(
        dropped.begin(), dropped.begin() + static_cast<ptrdiff_t>(std::min(dropped.size(), kMostShown)));
    report.warnings.push_back(fmt::format("dropped {} that PyTorch would refuse: {}{}", counted(dropped.size(), "file"),
                                          join(shown, ", "), dropped.size() > kMostShown ? " and others" : ""));
  }
}

PartRun ArchiveDraft::edited_entry(size_t entry, const std::vector<size_t>& storages) const {
  const Bytes& whole = archive_.container.entries[entry].bytes;
  // What lies at each offset: a storage, or a field that repeats its CRC.
  std::map<uint64_t, std::pair<size_t, bool>> places;
  for (const size_t index : storages) {
    const Storage& storage = archive_.storages[index];
    bool apart = places.emplace(storage.offset, std::pair(index, false)).second;
    for (const uint64_t field : storage.nested ? crc_fields(*whole, *storage.nested) : std::vector<uint64_t>()) {
      apart &= places.emplace(field, std::pair(index, true)).second;
    }
    if (!apart) fail_damaged("{} is damaged: its storages overlap", whole->name());
  }
  PartRun run;
  std::map<size_t, size_t> part_of_storage;
  uint64_t at = 0;
  for (const auto& [offset, place] : places) {
    if (offset < at) fail_damaged("{} is damaged: its storages overlap", whole->name());
    if (offset > at) run.parts.push_back(part_of(slice(whole, at, offset - at)));
    if (!place.second) part_of_storage[place.first] = run.parts.size();
    run.parts.push_back(place.second ? Part{nullptr, place.first}
                                     : part_of(archive_.storages[place.first].bytes, edits_.at(place.first)));
    at = offset + run.parts.back().size();
  }
  whole->check_range(0, at);
  run.parts.push_back(part_of(slice(whole, at, whole->size() - at)));
  for (Part& part : run.parts) {
    if (!part.plan) part.crc_of = part_of_storage.at(part.crc_of);
  }
  return run;
}

void ArchiveDraft::put_run(const std::string& name, PartRun run) {
  const auto [found, is_new] = index_.emplace(name, entries_.size());
  if (is_new) entries_.emplace_back(name, std::nullopt);
  entries_[found->second].second = std::move(run);
}

void ArchiveDraft::put(const std::string& name, std::string content) {
  put_run(name, {{part_of(memory_bytes(name, std::move(content)))}});
}

void ArchiveDraft::put(const std::string& name, const std::vector<Bytes>& parts) {
  PartRun run;
  for (const Bytes& part : parts) run.parts.push_back(part_of(part));
  put_run(name, std::move(run));
}

void ArchiveDraft::put_storage(const std::string& name, size_t storage) {
  const Storage& place = archive_.storages[storage];
  if (const auto edits = edits_.find(storage); edits != edits_.end())
    return put_run(name, {{part_of(place.bytes, edits->second)}});
  const auto crc = place.nested               ? place.nested->crc
                   : archive_.is_raw(storage) ? archive_.container.entries[place.entry].crc
                                              : std::nullopt;
  put_run(name, {{part_of(place.bytes)}, 0, crc});
}

void ArchiveDraft::rename(const std::string& from, const std::string& to) {
  auto node = index_.extract(from);
  if (node.empty()) return;
  remove(to);
  entries_[node.mapped()].first = node.key() = to;
  index_.insert(std::move(node));
}

void ArchiveDraft::remove(const std::string& name) {
  if (const auto node = index_.extract(name)) entries_[node.mapped()].second.reset();
}

uint64_t ArchiveDraft::write(const OutputFile* file, Job& job) {
  if (notes != read_notes(archive_.container)) put(kNotesEntry, notes_text(archive_.container, notes));
  ZipLayout layout;
  std::vector<PartRun> runs;
  for (auto& [name, run] : entries_) {
    if (!run) continue;
    run->offset = layout.add(top.empty() ? name : top + "/" + name, run->size()).data_offset;
    runs.push_back(std::move(*run));
  }
  const uint64_t size = layout.directory_offset() + layout.directory().size();
  if (file != nullptr) file->reserve(size);
  write_runs(runs, file, true, job);
  if (file == nullptr) return 0;
  for (size_t i = 0; i < runs.size(); ++i) {
    layout.set_crc(i, runs[i].crc.value_or(0));
    file->write(layout.members()[i].header_offset, as_bytes(ZipLayout::local_header(layout.members()[i])));
  }
  file->write(layout.directory_offset(), as_bytes(layout.directory()));
  return size;
}

}  // namespace pt2kit
