#include "lib/sink/in_place.h"

#include "formats/io/crc.h"
#include "formats/pt2/provenance.h"
#include "formats/support/fail.h"
#include "formats/zip/zip_format.h"
#include "formats/zip/zip_writer.h"
#include "lib/plan/graph_scales.h"

namespace pt2kit {
namespace {

std::string crc_field(uint32_t crc) {
  std::string field;
  append(field, crc);
  return field;
}

const ZipIndex& zip_of(const Archive& archive) {
  if (!archive.container.zip) fail_usage("{} is not a zip; write a new archive with -o", archive.name);
  return *archive.container.zip;
}

}  // namespace

InPlaceUpdate::InPlaceUpdate(const File& file, const Archive& archive, const Plan& plan, Job& job)
    : file_(file),
      archive_(archive),
      zip_(zip_of(archive)),
      journal_path_(journal_path(file.name())),
      patches_(journal_path_),
      frame_{.old_size = file.size(),
             .old_end_offset = zip_.end_offset,
             .new_size = file.size(),
             .new_end_offset = zip_.end_offset} {
  stage_storages(plan, job);
  for (const auto& [entry, patches] : graph_scale_patches(archive, plan)) {
    for (const BytePatch& patch : patches) patch_entry(archive.container.index.at(entry), patch.offset, *patch.text);
  }
  const Provenance& provenance = plan.provenance;
  const bool writes_provenance =
      provenance != archive.provenance || (provenance.describes_values() && !crc_changes_.empty());
  const bool has_provenance = archive.container.find(kProvenanceEntry).has_value();
  const std::string text = writes_provenance ? provenance_text(archive.container, provenance, new_digest()) : "";
  if (writes_provenance && has_provenance) stage_provenance(text);
  stage_crcs();
  if (writes_provenance && !has_provenance) stage_new_directory(text);
}

WeightsDigest InPlaceUpdate::new_digest() const {
  WeightsDigest digest;
  for (size_t i = 0; i < archive_.container.entries.size(); ++i) {
    const Entry& entry = archive_.container.entries[i];
    digest.add(entry.name, entry.crc.value_or(0) ^ (crc_changes_.contains(i) ? crc_changes_.at(i) : 0));
  }
  return digest;
}

const Entry& InPlaceUpdate::changeable_entry(size_t index) const {
  const Entry& entry = archive_.container.entries[index];
  if (entry.compressed)
    refuse("{} is deflated, which --in-place cannot update; write a new archive with -o", entry.bytes->name());
  return entry;
}

void InPlaceUpdate::stage_storages(const Plan& plan, Job& job) {
  const auto locate = [&](const Storage& storage) {
    return PatchSet::Position{0, data_offset(*zip_.file, changeable_entry(storage.entry)) + storage.offset};
  };
  for (const auto& [index, change] : patches_.stage(plan, locate, job)) {
    const Storage& storage = archive_.storages[index];
    const ByteSource& entry = *archive_.container.entries[storage.entry].bytes;
    crc_changes_[storage.entry] ^= crc_concat(change, 0, entry.size() - storage.offset - storage.bytes->size());
    if (!storage.nested) continue;
    for (const uint64_t field : crc_fields(entry, *storage.nested))
      patch_entry(storage.entry, field, crc_field(storage.nested->crc.value_or(0) ^ change));
  }
}

void InPlaceUpdate::patch_entry(size_t index, uint64_t offset, const std::string& content) {
  const Entry& entry = changeable_entry(index);
  const std::string before = entry.bytes->read_string(offset, content.size());
  crc_changes_[index] ^=
      crc_after_change(0, as_bytes(before), as_bytes(content), entry.bytes->size() - offset - content.size());
  patch_file(data_offset(*zip_.file, entry) + offset, content);
}

void InPlaceUpdate::patch_file(uint64_t offset, const std::string& content) {
  patches_.add({0, offset}, zip_.file->read_string(offset, content.size()), content);
  if (offset >= zip_.directory_offset) directory_patches_[offset - zip_.directory_offset] = content;
}

void InPlaceUpdate::stage_provenance(const std::string& text) {
  const size_t index = archive_.container.index.at(kProvenanceEntry);

  if (text.size() != archive_.container.entries[index].bytes->size())
    refuse("the version is too long to record in place; write a new archive with -o");
  patch_entry(index, 0, text);
}

void InPlaceUpdate::stage_crcs() {
  for (const auto& [index, change] : crc_changes_) {
    const Entry& entry = archive_.container.entries[index];
    for (const uint64_t field : crc_fields(*zip_.file, entry))
      patch_file(field, crc_field(entry.crc.value_or(0) ^ change));
  }
}

// The new entry and a new directory go after the old end, so that undoing them is cutting them off.
void InPlaceUpdate::stage_new_directory(const std::string& provenance_text) {
  std::string records = zip_.file->read_string(zip_.directory_offset, zip_.directory_size);
  for (const auto& [offset, content] : directory_patches_) records.replace(offset, content.size(), content);
  ZipLayout layout(frame_.old_size);
  layout.comment = zip_.comment;
  const ZipLayout::Member& member =
      layout.add(archive_.container.zip_prefix + kProvenanceEntry, provenance_text.size());
  layout.set_crc(0, crc_of(as_bytes(provenance_text)));
  tail_ = ZipLayout::local_header(member) + provenance_text +
          layout.directory(std::move(records), archive_.container.zip_entry_count);
  const uint64_t end_bytes = zip_format::kEndBytes + zip_.comment.size();
  tail_.replace(tail_.size() - end_bytes, sizeof(uint32_t), crc_field(zip_format::kSpoiledEndSignature));
  frame_.new_size += tail_.size();
  frame_.new_end_offset = frame_.new_size - end_bytes;
}

uint64_t InPlaceUpdate::commit(Operation& operation) {
  if (patches_.size() == 0 && tail_.empty()) return 0;
  try {
    patches_.journal().publish(frame_, file_.status());
    set_end_signature(file_, frame_.old_end_offset, false);
    patches_.write(0, file_, operation.job());
    file_.write(frame_.old_size, as_bytes(tail_));
    file_.sync();
    try {
      set_end_signature(file_, frame_.new_end_offset, true);
    } catch (const Error&) {
      // Without this, the rollback would take the update for finished.
      set_end_signature(file_, frame_.new_end_offset, false);
      throw;
    }
  } catch (const std::exception& cause) {
    try {
      if (std::error_code ignored; std::filesystem::exists(journal_path_, ignored)) recover(file_, journal_path_);
    } catch (const Error& second) {
      fail_io("{}. Rolling back failed too ({}): keep {}, and the next pt2 command that writes will try again",
              cause.what(), second.what(), journal_path_.string());
    }
    throw;
  }
  operation.try_afterwards("the update is complete, but", [&] { remove_journal(journal_path_); });
  return patches_.size() + tail_.size();
}

}  // namespace pt2kit
