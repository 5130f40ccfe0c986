#pragma once

#include <vector>

#include "gpu/accelerator.h"

namespace pt2kit {

/// The tasks that wait for one stream, gathered so that each launch covers many tiles. The tasks of one *chain* run in
/// the order that they were added. Different chains are independent, so their tasks may share a launch.
class TaskBatches {
 public:
  /// The most that one more task adds to `table_bytes`.
  static constexpr size_t kLargestEntry = sizeof(BatchEntry<GpuTask>) + kAccessBytes;

  void begin_chain() { first_joinable_ = 0; }
  bool has_chain_tasks() const { return first_joinable_ > 0; }
  void add(const GpuTask& task, uint32_t blocks);

  size_t table_bytes() const;
  /// Sends the tables by way of `pinned` to `device`, each of which has room for `table_bytes`, and launches the
  /// batches.
  void launch(RawStream& stream, std::byte* pinned, std::byte* device);
  void clear();

 private:
  struct Batch {
    size_t task_type;
    Kernel (*kernel_for)(const std::byte* table, uint32_t count);
    std::string table = {};
    uint32_t count = 0;
    uint32_t blocks = 0;
  };

  std::vector<Batch> batches_;
  size_t first_joinable_ = 0;  // The batch after the one that holds the chain's last task.
};

}  // namespace pt2kit
