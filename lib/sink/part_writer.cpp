#include "lib/sink/part_writer.h"

#include <algorithm>
#include "formats/io/buffer.h"
#include "formats/io/crc.h"
#include "formats/support/fail.h"

namespace pt2kit {
namespace {

struct TileTask {
  PartRun* run;
  Part* part;
  StoragePlan::Tile tile;
  uint64_t file_offset;
  uint32_t crc = 0;
};

/// Calls `work` for each tile of the runs, and returns the tasks in the order of the file.
template <typename Work>
std::vector<TileTask> for_each_tile(std::vector<PartRun>& runs, Job& job, const Work& work) {
  std::vector<TileTask> tasks;
  for (PartRun& run : runs) {
    uint64_t offset = run.offset;
    for (Part& part : run.parts) {
      // Each tile of values from a GPU costs a wait.
      const uint64_t tile_bytes = tile_bytes_for(job) * (part.plan->takes_values_from_gpu() ? 4 : 1);
      for (const StoragePlan::Tile& tile : part.plan->tiles(tile_bytes))
        tasks.push_back({.run = &run, .part = &part, .tile = tile, .file_offset = offset + tile.offset});
      offset += part.plan->size();
    }
    job.expect(run.size());
  }
  // Scales come first in a file, and would keep the disk waiting for a pass over all the floats. Codes yield them
  // anyway.
  std::vector<TileTask*> order;
  for (TileTask& task : tasks) order.push_back(&task);
  std::ranges::stable_partition(order, [](const TileTask* task) {
    return task->tile.view == nullptr || !task->tile.view->edits.back().edit->is_by_product();
  });
  job.for_each(order.size(), [&](size_t index) {
    work(*order[index], *order[index]->part->plan);
    job.advance(order[index]->tile.size);
  });
  return tasks;
}

/// Like `crc_concat`, without its cost for the many runs that have a single tile.
uint32_t append_crc(uint32_t first, uint32_t second, uint64_t second_size) {
  return first == 0 ? second : crc_concat(first, second, second_size);
}

void join_crcs(const std::vector<TileTask>& tasks, std::vector<PartRun>& runs) {
  for (const TileTask& task : tasks) task.part->crc = append_crc(task.part->crc, task.crc, task.tile.size);
  for (PartRun& run : runs) {
    if (run.crc) continue;
    uint32_t whole = 0;
    for (const Part& part : run.parts) whole = append_crc(whole, part.crc, part.plan->size());
    run.crc = whole;
  }
}

}  // namespace

Part part_of(Bytes base, std::vector<ViewEdit> edits) {
  return {std::make_shared<StoragePlan>(std::move(base), std::move(edits))};
}

uint64_t PartRun::size() const {
  uint64_t total = 0;
  for (const Part& part : parts) total = checked_add(total, part.plan->size());
  return total;
}

void write_runs(std::vector<PartRun>& runs, const OutputFile& file, Checksums checksums, Job& job) {
  const auto tasks = for_each_tile(runs, job, [&](TileTask& task, const StoragePlan& plan) {
    const bool is_unchanged = task.run->crc && plan.is_verbatim(task.tile);
    if (is_unchanged && file.copy(plan.base(), task.tile.offset, task.tile.size, task.file_offset)) return;
    const Buffer buffer(task.tile.size);
    plan.produce(task.tile, buffer.data());
    if (checksums == Checksums::crc32 && !is_unchanged) task.crc = crc_of(buffer.span());
    file.write(task.file_offset, buffer.span());
  });
  if (checksums == Checksums::crc32) join_crcs(tasks, runs);
}

void rehearse_runs(std::vector<PartRun>& runs, Job& job) {
  for_each_tile(runs, job, [](const TileTask& task, const StoragePlan& plan) {
    if (!plan.is_verbatim(task.tile)) plan.produce(task.tile, Buffer(task.tile.size).data());
  });
}

}  // namespace pt2kit
