#pragma once

#include <cstdint>
#include <mutex>
#include <vector>

#include "gpu/allocation.h"

namespace pt2kit {

class MemorySpace;

struct StagingBlock {
  Allocation memory;
  uint64_t size = 0;
  bool is_spilled = false;  // Whether the block is pinned host memory, because the GPU had no room.

  /// Whether only the space that keeps this block refers to it.
  bool is_idle() const { return memory.use_count() == 1; }
};

/// The memory in which one delta waits for its commit: blocks from a space, which go back when this object is
/// destroyed. Any thread may reserve room.
class Staging {
 public:
  /// `expected_bytes` is only for the message of a refusal.
  Staging(MemorySpace& space, uint64_t expected_bytes) : space_(space), expected_bytes_(expected_bytes) {}

  /// Reserves room, or fails with a message that gives the sizes.
  std::byte* reserve(uint64_t size);

  uint64_t reserved_bytes() const { return reserved_bytes_; }
  uint64_t largest_reservation() const { return largest_reservation_; }
  /// The room that was held when the last reservation was made, and is unused.
  uint64_t spare_bytes() const { return left_; }
  uint64_t spilled_bytes() const { return spilled_bytes_; }

 private:
  MemorySpace& space_;
  uint64_t expected_bytes_;
  std::mutex mutex_;
  std::vector<StagingBlock> blocks_;
  uint64_t left_ = 0;  // The bytes left in the last block.
  uint64_t reserved_bytes_ = 0;
  uint64_t largest_reservation_ = 0;
  uint64_t spilled_bytes_ = 0;
};

}  // namespace pt2kit
