#include "lib/resident/load_sink.h"

#include <deque>

#include "formats/numeric/checksums.h"
#include "formats/packed/chunk_codec.h"
#include "lib/plan/planned_values.h"

namespace pt2kit {
namespace {

/// A tile this small is still in the cache when it is searched and summed.
constexpr uint64_t kHostTileBytes = 2 << 20;

}  // namespace

/// The filling of a tensor's slices from one of its chunks.
struct LoadSink::SliceTask {
  size_t storage;           // In the live target.
  const StorageView* view;  // The view in the plan's result.
  const Tensor* values;
  Range chunk;
  std::atomic<uint64_t> checksum = 0;
  std::optional<uint64_t> hash = {};
};

void LoadSink::run(Operation& operation, Plan& plan) {
  fill_storages(plan, operation.job());
  fill_slices(plan, operation.job());
}

uint64_t LoadSink::write(MemorySpace& space, std::byte* to, size_t size, const Stream::Producer& produce) const {
  uint64_t checksum = 0;
  std::invoke(live_.options.verify ? &Stream::write_verified : &Stream::write, space.stream(), to, size,
              [&](std::byte* out) {
                produce(out);
                checksum = memory_checksum(to, out, size);
              });
  return checksum;
}

void LoadSink::fill_storages(const Plan& plan, Job& job) {
  struct Task {
    size_t storage;
    const StoragePlan* content;
    StoragePlan::Tile tile;
    uint64_t checksum = 0;
  };
  StorageEdits edits = plan.edits_by_storage();
  std::deque<StoragePlan> contents;
  std::vector<Task> tasks;
  for (const auto& [index, storage] : live_.storages) {
    const StoragePlan& content = contents.emplace_back(plan.result().storages[index].bytes, std::move(edits[index]));
    for (const StoragePlan::Tile& tile :
         content.tiles(storage.space->is_host() ? kHostTileBytes : Stream::kLargestTile))
      tasks.push_back({index, &content, tile});
    live_.as_loaded[index] = {};
    job.expect(storage.size);
  }
  PendingWrites pending(live_.spaces);
  job.for_each(tasks.size(), [&](size_t index) {
    Task& task = tasks[index];
    const ResidentStorage& storage = live_.storages.at(task.storage);
    task.checksum = write(*storage.space, storage.memory.get() + task.tile.offset, task.tile.size, [&](std::byte* out) {
      task.content->produce(task.tile, out);
      if (task.tile.view == nullptr) scan_.search(task.storage, task.tile.offset, {out, task.tile.size});
    });
    job.advance(task.tile.size);
  });
  pending.finish();
  for (const Task& task : tasks) live_.as_loaded[task.storage].memory_checksum += task.checksum;
}

void LoadSink::fill_slices(const Plan& plan, Job& job) {
  if (live_.sliced.empty()) return;
  PlannedValues planned(plan, PlannedValues::Tallies::counted);
  std::deque<Tensor> tensors;
  std::deque<SliceTask> tasks;
  for (const auto& [index, tensor] : live_.sliced) {
    const Tensor& values = tensors.emplace_back(planned.of(tensor.ids[0]));
    live_.as_loaded[index] = {};
    for (const Range chunk : cut({0, values.count()}, kChunkElements)) {
      if (std::ranges::none_of(tensor.slices,
                               [&](const LiveSlice& slice) { return slice.box.indices_in(chunk).count > 0; }))
        continue;
      tasks.emplace_back(index, plan.result().at(tensor.ids[0]).views.data(), &values, chunk);
      job.expect(bytes_of(chunk.count, values.dtype));
    }
  }
  PendingWrites pending(live_.spaces);
  job.for_each(tasks.size(), [&](size_t index) {
    fill_chunk(tasks[index]);
    job.advance(bytes_of(tasks[index].chunk.count, tasks[index].values->dtype));
  });
  pending.finish();
  for (const SliceTask& task : tasks) {
    ExpectedValues& expected = live_.as_loaded[task.storage];
    expected.memory_checksum += task.checksum;
    if (task.hash) expected.chunk_hashes.emplace(task.chunk.first / kChunkElements, *task.hash);
  }
}

// The whole chunk is read, since its hash is what lets a part of it check a packed delta later.
void LoadSink::fill_chunk(SliceTask& task) {
  const DType dtype = task.values->dtype;
  const Buffer values(bytes_of(task.chunk.count, dtype));
  task.values->read(task.chunk, values.data());
  scan_.search(task.view->storage, 0, values.span());
  for (const LiveSlice& slice : live_.sliced.at(task.storage).slices) {
    const Range held = slice.box.indices_in(task.chunk);
    if (held.count == 0) continue;
    const bool checks_itself =
        slice.box.is_contiguous() && held.count == task.chunk.count && task.chunk.count == kChunkElements;
    if (!checks_itself && !task.hash) task.hash = hash_of(values.span());
    const auto gather = [&](std::byte* out) { slice.box.gather(task.chunk, size_of(dtype), values.data(), out); };
    if (slice.view.layout.is_row_major()) {
      task.checksum +=
          write(*slice.space, slice.view.base + bytes_of(held.first, dtype), bytes_of(held.count, dtype), gather);
      continue;
    }
    const std::shared_ptr<Stream> stream = slice.space->stream();
    const Move move = slice.view.move(held, stream->lend(bytes_of(held.count, dtype), gather));
    stream->move(move, Direction::scatter);
    stream->checksum(move, Summed::packed, [&task](const MemoryChecksum& part) { task.checksum += part.sum; });
  }
}

}  // namespace pt2kit
