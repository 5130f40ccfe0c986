#include "lib/sink/in_place.h"

#include <deque>

#include "formats/io/buffer.h"
#include "formats/io/crc.h"
#include "formats/pt2/notes.h"
#include "formats/support/fail.h"
#include "formats/zip/zip_format.h"
#include "formats/zip/zip_writer.h"
#include "lib/plan/storage_plan.h"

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

/// The first byte that differs, and the number from there to the last.
std::pair<uint64_t, uint64_t> differing_span(ConstByteSpan a, ConstByteSpan b) {
  if (std::memcmp(a.data(), b.data(), a.size()) == 0) return {0, 0};
  const auto first = static_cast<uint64_t>(std::ranges::mismatch(a, b).in1 - a.begin());
  const auto after = static_cast<uint64_t>(std::mismatch(a.rbegin(), a.rend(), b.rbegin()).first - a.rbegin());
  return {first, a.size() - after - first};
}

}  // namespace

InPlaceUpdate::InPlaceUpdate(const File& file, const Archive& archive, const Plan& plan, Job& job)
    : file_(file),
      archive_(archive),
      zip_(zip_of(archive)),
      journal_path_(journal_path(file.name())),
      journal_(journal_path_),
      frame_{.old_size = file.size(),
             .old_end_offset = zip_.end_offset,
             .new_size = file.size(),
             .new_end_offset = zip_.end_offset} {
  stage_storages(plan.edits_by_storage(), job);
  const Notes& notes = plan.notes;
  const bool writes_notes = notes != archive.notes || (notes.version && !crc_changes_.empty());
  const bool has_notes = archive.container.find(kNotesEntry).has_value();
  const std::string text = writes_notes ? notes_text(archive.container, notes, new_digest()) : "";
  if (writes_notes && has_notes) stage_notes(text);
  stage_crcs();
  if (writes_notes && !has_notes) stage_new_directory(text);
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

void InPlaceUpdate::stage_storages(const StorageEdits& edits, Job& job) {
  struct Task {
    size_t storage;
    const StoragePlan* plan;
    StoragePlan::Tile tile;
    uint32_t crc_change = 0;  // As if the storage ended with the patch.
    uint64_t end = 0;         // Of the patch in the storage.
  };
  std::deque<StoragePlan> plans;
  std::vector<Task> tasks;
  uint64_t staged_bytes = 0;
  for (const auto& [index, view_edits] : edits) {
    const Storage& storage = archive_.storages[index];
    if (storage.bytes->size() == 0) continue;
    const uint64_t start = data_offset(*zip_.file, changeable_entry(storage.entry)) + storage.offset;
    const StoragePlan& plan = plans.emplace_back(storage.bytes, view_edits);
    for (const StoragePlan::Tile& tile : plan.changed_tiles(tile_bytes_for(job))) {
      tasks.push_back({index, &plan, tile});
      patches_.push_back({start + tile.offset, 0, staged_bytes});
      staged_bytes += tile.size;
    }
  }
  staged_ = scratch_bytes("the new values", staged_bytes);
  job.expect(staged_bytes);
  job.for_each(tasks.size(), [&](size_t index) {
    Task& task = tasks[index];
    Patch& patch = patches_[index];
    const Buffer before(task.tile.size);
    const Buffer after(task.tile.size);
    task.plan->base().read(task.tile.offset, before.span());
    task.plan->produce(task.tile, after.data());
    const auto [first, size] = differing_span(before.span(), after.span());
    job.advance(task.tile.size);
    if (size == 0) return;
    patch.file_offset += first;
    patch.size = size;
    journal_.add(patch.file_offset, before.span().subspan(first, size));
    staged_->write(patch.staged_offset, after.span().subspan(first, size));
    task.crc_change = crc_after_change(0, before.span().subspan(first, size), after.span().subspan(first, size), 0);
    task.end = task.tile.offset + first + size;
  });
  std::erase_if(patches_, [](const Patch& patch) { return patch.size == 0; });

  // A CRC is linear, so it follows from the changed bytes alone, and damage elsewhere still shows.
  std::map<size_t, uint32_t> by_storage;
  for (const Task& task : tasks) {
    if (task.end > 0) by_storage[task.storage] ^= crc_concat(task.crc_change, 0, task.plan->size() - task.end);
  }
  for (const auto& [index, change] : by_storage) {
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

void InPlaceUpdate::patch_file(uint64_t offset, std::string content) {
  journal_.add(offset, as_bytes(zip_.file->read_string(offset, content.size())));
  patches_.push_back({.file_offset = offset, .size = content.size(), .content = std::move(content)});
}

void InPlaceUpdate::stage_notes(const std::string& text) {
  const size_t index = archive_.container.index.at(kNotesEntry);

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
void InPlaceUpdate::stage_new_directory(const std::string& notes_text) {
  std::string records = zip_.file->read_string(zip_.directory_offset, zip_.directory_size);
  for (const Patch& patch : patches_) {
    if (patch.file_offset >= zip_.directory_offset)
      records.replace(patch.file_offset - zip_.directory_offset, patch.size, patch.content);
  }
  ZipLayout layout(frame_.old_size);
  layout.comment = zip_.comment;
  const ZipLayout::Member& member = layout.add(archive_.container.zip_prefix + kNotesEntry, notes_text.size());
  layout.set_crc(0, crc_of(as_bytes(notes_text)));
  tail_ = ZipLayout::local_header(member) + notes_text +
          layout.directory(std::move(records), archive_.container.zip_entry_count);
  const uint64_t end_bytes = zip_format::kEndBytes + zip_.comment.size();
  tail_.replace(tail_.size() - end_bytes, sizeof(uint32_t), crc_field(zip_format::kSpoiledEndSignature));
  frame_.new_size += tail_.size();
  frame_.new_end_offset = frame_.new_size - end_bytes;
}

void InPlaceUpdate::write_patches(Job& job) const {
  for (const Patch& patch : patches_) job.expect(patch.size);
  job.for_each(patches_.size(), [&](size_t index) {
    const Patch& patch = patches_[index];
    const Buffer staged(patch.content.empty() ? patch.size : 0);
    staged_->read(patch.staged_offset, staged.span());
    file_.write(patch.file_offset, patch.content.empty() ? ConstByteSpan(staged.span()) : as_bytes(patch.content));
    job.advance(patch.size);
  });
  file_.write(frame_.old_size, as_bytes(tail_));
  file_.sync();
}

uint64_t InPlaceUpdate::commit(Operation& operation) {
  if (patches_.empty() && tail_.empty()) return 0;
  try {
    journal_.publish(frame_, file_);
    set_end_signature(file_, frame_.old_end_offset, false);
    write_patches(operation.job());
    try {
      set_end_signature(file_, frame_.new_end_offset, true);
    } catch (const Error&) {
      set_end_signature(file_, frame_.new_end_offset, false);  // Or the rollback would take the update for finished.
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
  uint64_t total = tail_.size();
  for (const Patch& patch : patches_) total += patch.size;
  return total;
}

}  // namespace pt2kit
