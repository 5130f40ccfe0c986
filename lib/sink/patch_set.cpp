#include "lib/sink/patch_set.h"

#include <algorithm>
#include "formats/io/buffer.h"
#include "formats/io/crc.h"
#include "formats/journal/patch.h"
#include "formats/support/fail.h"

namespace pt2kit {
namespace {

constexpr uint64_t kPatchFrameBytes = 16;

void append_patch(std::string& batch, uint64_t offset, std::string_view patch) {
  append(batch, offset);
  append(batch, static_cast<uint32_t>(patch.size()));
  batch += patch;
}

void write_patches(const ByteSource& batch, const File& file) {
  const Buffer patches(batch.size());
  batch.read(0, patches.span());
  for (ByteReader in({patches.as<char>(), patches.size()}, "a batch of patches"); !in.rest().empty();) {
    const auto offset = in.next<uint64_t>();
    write_patch(file, offset, in.take(in.next<uint32_t>()));
  }
}

size_t word_width(const StoragePlan::Tile& tile) {
  return tile.view != nullptr ? size_of(component_of(tile.view->dtype)) : 2 - tile.size % 2;
}

}  // namespace

std::map<size_t, uint32_t> PatchSet::stage(const Plan& plan, const Locate& locate, Job& job) {
  struct Task {
    size_t storage;
    const StoragePlan* content;
    StoragePlan::Tile tile;
    Position position;
    Bytes patches = {};
    uint64_t changed_bytes = 0;
    uint32_t crc_change = 0;  // The change of the CRC, as if the storage ended with the tile.
  };
  const bool is_packed =
      std::ranges::all_of(plan.changes, [](const Change& change) { return change.form == Form::packed; });
  std::vector<Task> tasks;
  uint64_t most_bytes = 0;
  for (auto& [index, edits] : plan.edits_by_storage()) {
    const Storage& storage = plan.source().storages[index];
    if (storage.bytes->size() == 0) continue;
    const Position start = locate(storage);
    const StoragePlan& content = contents_.emplace_back(storage.bytes, std::move(edits));
    for (const StoragePlan::Tile& tile : content.changed_tiles(std::min<uint64_t>(tile_bytes_for(job), 512 << 10))) {
      tasks.push_back(
          {.storage = index, .content = &content, .tile = tile, .position = {start.file, start.offset + tile.offset}});
      most_bytes += tile.size + kPatchFrameBytes;
      job.expect(tile.size);
    }
  }
  const std::shared_ptr<WritableBytes> staged = scratch_bytes("the new values", most_bytes);
  std::atomic<uint64_t> staged_bytes = 0;
  job.for_each(tasks.size(), [&](size_t index) {
    Task& task = tasks[index];
    const Buffer before(task.tile.size);
    const Buffer after(task.tile.size);
    task.content->base().read(task.tile.offset, before.span());
    task.content->produce(task.tile, after.data(), before.data());
    std::string batch;
    for (const SpanChange& change : changes_between(before.span(), after.span(), word_width(task.tile))) {
      journal_.add(task.position.file, task.position.offset + change.offset, change.undo);
      append_patch(batch, task.position.offset + change.offset, change.redo);
      task.changed_bytes += change.size;
    }
    job.advance(task.tile.size);
    if (batch.empty()) return;
    task.crc_change = crc_of(before.span()) ^ crc_of(after.span());
    if (is_packed && task.content->is_made_by_tiles() && batch.size() > task.tile.size / 8) return;
    const uint64_t at = staged_bytes.fetch_add(batch.size());
    staged->write(at, as_bytes(batch));
    task.patches = slice(staged, at, batch.size());
  });
  // A CRC is linear, so it follows from the changed bytes alone, and damage elsewhere still shows.
  std::map<size_t, uint32_t> crc_changes;
  for (const Task& task : tasks) {
    if (task.changed_bytes == 0) continue;
    batches_[task.position.file].push_back({task.position.offset, task.tile.size, task.patches, task.tile});
    size_ += task.changed_bytes;
    crc_changes[task.storage] ^=
        crc_concat(task.crc_change, 0, task.content->size() - task.tile.offset - task.tile.size);
  }
  for (auto& [file, batches] : batches_) std::ranges::sort(batches, {}, &Batch::offset);
  return crc_changes;
}

void PatchSet::add(Position position, std::string_view before, std::string_view after) {
  journal_.add(position.file, position.offset, plain_patch(before));
  std::string batch;
  append_patch(batch, position.offset, plain_patch(after));
  batches_[position.file].push_back({position.offset, after.size(), memory_bytes("a patch", std::move(batch))});
  size_ += after.size();
}

void PatchSet::write(uint32_t number, const File& file, Job& job) const {
  if (!changes(number)) return;
  const std::vector<Batch>& batches = batches_.at(number);
  for (const Batch& batch : batches) job.expect(batch.size);
  const auto write_batch = [&](size_t index) {
    const Batch& batch = batches[index];
    if (batch.patches) {
      write_patches(*batch.patches, file);
    } else {
      const Buffer values(batch.size);
      file.read(batch.offset, values.span());
      StoragePlan::produce_again(batch.tile, values.data());
      file.write(batch.offset, values.span());
    }
    file.start_writeback(batch.offset, batch.size);
    job.advance(batch.size);
  };
  job.for_each(batches.size(), std::cref(write_batch));
}

}  // namespace pt2kit
