#include "gpu/task_batches.h"

#include <utility>

#include "formats/io/bytes.h"
#include "formats/support/fail.h"

namespace pt2kit {

void TaskBatches::add(const GpuTask& task, uint32_t blocks) {
  std::visit(
      [&]<typename Body>(const Body& body) {
        while (first_joinable_ < batches_.size() && batches_[first_joinable_].task_type != task.index())
          ++first_joinable_;
        if (first_joinable_ == batches_.size()) {
          batches_.push_back({task.index(), [](const std::byte* table, uint32_t count) -> Kernel {
                                return BatchKernel<Body>{reinterpret_cast<const BatchEntry<Body>*>(table), count};
                              }});
        }
        Batch& batch = batches_[first_joinable_++];
        append(batch.table, BatchEntry<Body>{batch.blocks, blocks, body});
        ++batch.count;
        batch.blocks += blocks;
      },
      task);
}

size_t TaskBatches::table_bytes() const {
  size_t total = 0;
  for (const Batch& batch : batches_) total += round_up<size_t>(batch.table.size(), kAccessBytes);
  return total;
}

void TaskBatches::launch(RawStream& stream, std::byte* pinned, std::byte* device) {
  if (batches_.empty()) return;
  const std::vector<Batch> batches = std::exchange(batches_, {});
  first_joinable_ = 0;
  std::vector<size_t> offsets{0};
  for (const Batch& batch : batches) {
    std::ranges::copy(as_bytes(batch.table), pinned + offsets.back());
    offsets.push_back(offsets.back() + round_up<size_t>(batch.table.size(), kAccessBytes));
  }
  stream.copy(device, pinned, offsets.back());
  for (size_t i = 0; i < batches.size(); ++i)
    stream.launch(batches[i].kernel_for(device + offsets[i], batches[i].count), batches[i].blocks);
}

void TaskBatches::clear() {
  batches_.clear();
  first_joinable_ = 0;
}

}  // namespace pt2kit
