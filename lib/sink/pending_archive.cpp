#include "lib/sink/pending_archive.h"

#include "formats/io/crc.h"
#include "formats/pt2/provenance.h"
#include "formats/support/text.h"
#include "formats/zip/zip_writer.h"

namespace pt2kit {
namespace {

EntryContent copy_of(const Bytes& bytes, std::optional<uint32_t> crc) {
  return {{.parts = {part_of(bytes)}, .crc = crc}};
}

void warn_of_dropped(const std::vector<std::string>& dropped, ChangeReport& report) {
  if (!dropped.empty())
    report.warnings.push_back(
        fmt::format("dropped {} that PyTorch would refuse: {}", counted(dropped.size(), "file"), first_few(dropped)));
}

}  // namespace

PendingArchive::PendingArchive(const Container& container, Plan& plan)
    : top(container.top), container_(container), plan_(plan), edits_(plan.edits_by_storage()) {
  std::map<size_t, std::vector<size_t>> edited;  // The edited storages of each entry.
  for (const auto& [index, unused] : edits_) {
    const Storage& storage = plan.result().storages[index];
    if (storage.extent != Storage::Extent::nowhere && storage.bytes->size() > 0) edited[storage.entry].push_back(index);
  }
  for (size_t i = 0; i < container.entries.size(); ++i) {
    const Entry& entry = container.entries[i];
    put_content(entry.name, edited.contains(i) ? edited_entry(entry.bytes, plan.result(), edited[i], edits_)
                                               : copy_of(entry.bytes, entry.crc));
  }
  for (const auto& [name, bytes] : plan.entries) put_content(name, copy_of(bytes, std::nullopt));
  warn_of_dropped(container.dropped, plan.report);
}

void PendingArchive::put_content(const std::string& name, EntryContent content) {
  const auto [found, is_new] = index_.emplace(name, entries_.size());
  if (is_new) entries_.emplace_back(name, std::nullopt);
  entries_[found->second].second = std::move(content);
}

void PendingArchive::put(const std::string& name, std::string content) {
  put_content(name, copy_of(memory_bytes(name, std::move(content)), std::nullopt));
}

void PendingArchive::put(const std::string& name, const std::vector<Bytes>& parts) {
  EntryContent content;
  for (const Bytes& part : parts) content.run.parts.push_back(part_of(part));
  put_content(name, std::move(content));
}

void PendingArchive::put_storage(const std::string& name, size_t index) {
  const Storage& storage = plan_.result().storages[index];
  if (const auto edits = edits_.find(index); edits != edits_.end())
    return put_content(name, {{.parts = {part_of(storage.bytes, edits->second)}}});
  if (storage.nested) return put_content(name, copy_of(storage.bytes, storage.nested->crc));
  put_content(name,
              copy_of(storage.bytes, storage.is_whole_entry() ? container_.entries[storage.entry].crc : std::nullopt));
}

void PendingArchive::rename(const std::string& from, const std::string& to) {
  auto node = index_.extract(from);
  if (node.empty()) return;
  remove(to);
  entries_[node.mapped()].first = node.key() = to;
  index_.insert(std::move(node));
}

void PendingArchive::remove(const std::string& name) {
  if (const auto node = index_.extract(name)) entries_[node.mapped()].second.reset();
}

uint64_t PendingArchive::write(const OutputFile& file, Job& job) {
  const bool writes_provenance = plan_.provenance.describes_values() || plan_.provenance != plan_.source().provenance;
  if (writes_provenance) put(kProvenanceEntry, provenance_text(container_, plan_.provenance, {}));
  ZipLayout layout;
  if (container_.zip) layout.comment = container_.zip->comment;
  std::vector<std::string_view> names;
  std::vector<PartRun> runs;
  std::vector<const std::vector<NestedCrc>*> nested_crcs;
  for (auto& [name, content] : entries_) {
    if (!content) continue;
    content->run.offset = layout.add(top.empty() ? name : top + "/" + name, content->run.size()).data_offset;
    runs.push_back(std::move(content->run));
    names.push_back(name);
    nested_crcs.push_back(&content->nested_crcs);
  }
  const uint64_t size = layout.directory_offset() + layout.directory().size();
  file.reserve(size);
  write_runs(runs, file, Checksums::crc32, job);
  // The provenance and the headers come last, since they hold the CRCs.
  WeightsDigest digest;
  for (size_t i = 0; i < runs.size(); ++i) {
    mend_nested_crcs(*nested_crcs[i], runs[i], file);
    digest.add(names[i], runs[i].crc.value_or(0));
  }
  for (size_t i = 0; i < runs.size(); ++i) {
    if (writes_provenance && names[i] == kProvenanceEntry) {
      const std::string text = provenance_text(container_, plan_.provenance, digest);
      file.write(runs[i].offset, as_bytes(text));
      runs[i].crc = crc_of(as_bytes(text));
    }
    layout.set_crc(i, runs[i].crc.value_or(0));
    file.write(layout.members()[i].header_offset, as_bytes(ZipLayout::local_header(layout.members()[i])));
  }
  file.write(layout.directory_offset(), as_bytes(layout.directory()));
  return size;
}

void PendingArchive::run_edits(Job& job) {
  std::vector<PartRun> runs;
  for (auto& [name, content] : entries_) {
    if (content) runs.push_back(std::move(content->run));
  }
  rehearse_runs(runs, job);
}

}  // namespace pt2kit
