#pragma once

#include "gpu/accelerator.h"
#include "gpu/staging.h"

namespace pt2kit {

/// A GPU's staging blocks, kept from one delta to the next: allocating or freeing can stall the whole device.
class StagingPool {
 public:
  /// The memory that a server keeps for its own needs. A delta that would take this memory waits in pinned host memory
  /// instead.
  static constexpr uint64_t kHeadroomBytes = uint64_t{256} << 20;

  explicit StagingPool(Accelerator& accelerator) : accelerator_(accelerator) {}

  /// A block of `least` bytes or more, which is idle again once the caller's copy is gone. It is pinned host memory
  /// only if the GPU has no room now.
  StagingBlock take(uint64_t least, uint64_t wanted);
  /// If `full` made the pool grow, grows it a little more, since the next delta will not be of quite the same size.
  void keep_spare(const Staging& full);
  void free_idle();

 private:
  uint64_t device_room() const;
  const StagingBlock* find_idle(bool is_spilled, uint64_t least) const;
  bool try_to_grow(uint64_t size);

  Accelerator& accelerator_;
  std::mutex mutex_;
  std::vector<StagingBlock> blocks_;
  bool has_grown_ = false;
};

}  // namespace pt2kit
