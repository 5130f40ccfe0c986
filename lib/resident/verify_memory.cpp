#include "lib/resident/verify_memory.h"

#include <atomic>

#include "formats/support/text.h"
#include "lib/describe/checks.h"

namespace pt2kit {
namespace {

struct SumTask {
  size_t storage;
  MemorySpace* space;
  Move move;
};

/// The checksum does not depend on the order of the elements, so a view is read in the order of its bytes.
void add_view(size_t storage, MemorySpace& space, DeviceView view, std::vector<SumTask>& tasks) {
  view.layout = view.layout.permuted(view.layout.storage_order());
  for (const Range range :
       cut({0, view.layout.count()}, static_cast<int64_t>(Stream::kLargestTile / size_of(view.dtype))))
    tasks.push_back({storage, &space, view.move(range)});
}

std::vector<SumTask> sum_tasks(const LiveWeights& live) {
  std::vector<SumTask> tasks;
  for (const auto& [index, storage] : live.storages) {
    const auto size = static_cast<int64_t>(storage.size);
    add_view(index, *storage.space, storage.view(DType::int32, Layout::row_major({size / 4})), tasks);
    add_view(index, *storage.space, storage.view(DType::uint8, {{size % 4}, {1}, size / 4 * 4}), tasks);
  }
  for (const auto& [index, tensor] : live.sliced) {
    for (const LiveSlice& slice : tensor.slices) add_view(index, *slice.space, slice.view, tasks);
  }
  return tasks;
}

}  // namespace

VerifyReport verify_memory(const LiveWeights& live, const Expectations& expected, const Job& job) {
  const std::vector<SumTask> tasks = sum_tasks(live);
  std::map<size_t, std::atomic<uint64_t>> found;
  for (const auto& [storage, values] : expected) found[storage] = 0;
  PendingWrites pending(live.spaces);
  job.for_each(tasks.size(), [&](size_t index) {
    const SumTask& task = tasks[index];
    task.space->stream()->checksum(task.move, Summed::present,
                                   [&sum = found.at(task.storage)](const MemoryChecksum& part) { sum += part.sum; });
  });
  pending.finish();

  std::map<size_t, std::set<std::string>> changed;
  for (size_t i = 0; i < live.tensors.size(); ++i) {
    const size_t storage = live.target.at(live.ids[i]).views[0].storage;
    if (found.at(storage) != expected.at(storage).memory_checksum) changed[storage].insert(live.tensors[i].name);
  }
  VerifyReport report;
  for (const SumTask& task : tasks) report.bytes_checked += task.move.bytes();
  for (const auto& [storage, names] : changed)
    add_fault(report, first_few({names.begin(), names.end()}), "another program has changed the values in memory",
              "pull again, which now fetches all the weights, or apply whole weights");
  return report;
}

}  // namespace pt2kit
