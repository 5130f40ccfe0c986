#include "lib/sink/part_writer.h"

#include "formats/io/buffer.h"
#include "formats/io/crc.h"
#include "formats/support/fail.h"

namespace pt2kit {
namespace {

struct WriteTask {
  const StoragePlan* plan;
  StoragePlan::Tile tile;
  uint64_t file_offset;
  bool crc_is_known;
  uint32_t crc = 0;
};

void run_task(WriteTask& task, const OutputFile* file, bool with_crc) {
  const bool verbatim = task.plan->is_verbatim(task.tile);
  if (verbatim && file == nullptr) return;
  if (verbatim && task.crc_is_known &&
      file->copy(task.plan->base(), task.tile.offset, task.tile.size, task.file_offset))
    return;
  const Buffer buffer(task.tile.size);
  task.plan->produce(task.tile, buffer.data());
  if (file == nullptr) return;
  if (with_crc && !task.crc_is_known) task.crc = crc_of(buffer.span());
  file->write(task.file_offset, buffer.span());
}

/// Joins the CRCs of a run's tasks, which begin at `task`, and writes the parts that repeat one.
void finish_run(PartRun& run, const WriteTask*& task, const OutputFile& file) {
  std::vector<uint32_t> crcs(run.parts.size());
  for (size_t i = 0; i < run.parts.size(); ++i) {
    for (uint64_t done = 0; run.parts[i].plan && done < run.parts[i].size(); done += task++->tile.size) {
      crcs[i] = done == 0 ? task->crc : crc_concat(crcs[i], task->crc, task->tile.size);
    }
  }
  if (run.crc) return;
  uint32_t whole = 0;
  uint64_t offset = run.offset;
  for (size_t i = 0; i < run.parts.size(); offset += run.parts[i++].size()) {
    if (!run.parts[i].plan) {
      const ConstByteSpan field = std::as_bytes(std::span(&crcs[run.parts[i].crc_of], 1));
      file.write(offset, field);
      crcs[i] = crc_of(field);
    }
    whole = i == 0 ? crcs[i] : crc_concat(whole, crcs[i], run.parts[i].size());
  }
  run.crc = whole;
}

}  // namespace

Part part_of(Bytes base, std::vector<ViewEdit> edits) {
  return {std::make_shared<StoragePlan>(std::move(base), std::move(edits))};
}

uint64_t PartRun::size() const {
  uint64_t total = 0;
  for (const Part& part : parts) total = checked_add(total, part.size());
  return total;
}

void write_runs(std::vector<PartRun>& runs, const OutputFile* file, bool with_crcs, Job& job) {
  std::vector<WriteTask> tasks;
  for (const PartRun& run : runs) {
    uint64_t offset = run.offset;
    for (const Part& part : run.parts) {
      for (const StoragePlan::Tile& tile :
           part.plan ? part.plan->tiles(tile_bytes_for(job)) : std::vector<StoragePlan::Tile>()) {
        tasks.push_back({part.plan.get(), tile, offset + tile.offset, run.crc.has_value()});
        job.expect(tile.size);
      }
      offset += part.size();
    }
  }
  job.for_each(tasks.size(), [&](size_t index) {
    run_task(tasks[index], file, with_crcs);
    job.advance(tasks[index].tile.size);
  });
  if (file == nullptr || !with_crcs) return;
  const WriteTask* task = tasks.data();
  for (PartRun& run : runs) finish_run(run, task, *file);
}

}  // namespace pt2kit
