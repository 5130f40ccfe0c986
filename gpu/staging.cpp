#include "gpu/staging.h"

#include <algorithm>

#include "formats/support/fail.h"
#include "gpu/memory_space.h"

namespace pt2kit {

std::byte* Staging::reserve(uint64_t size) {
  constexpr uint64_t kSmallestBlock = uint64_t{1} << 20;
  constexpr uint64_t kLargestBlock = uint64_t{256} << 20;
  size = round_up<uint64_t>(std::max<uint64_t>(size, 1), kAllocationAlignment);
  const std::lock_guard lock(mutex_);
  if (size > left_) {
    // Blocks double, so a small delta takes little and a large one takes few.
    const uint64_t wanted = std::max(size, std::clamp(reserved_bytes_ + size, kSmallestBlock, kLargestBlock));
    try {
      left_ = blocks_.emplace_back(space_.take_staging(size, wanted)).size;
    } catch (const Error& error) {
      throw Error(
          error.kind(),
          fmt::format("cannot stage the delta beside the weights on {}: it needs about {} bytes, and got {}: {}",
                      space_.description(), std::max(expected_bytes_, reserved_bytes_ + size), reserved_bytes_,
                      error.what()));
    }
  }
  const StagingBlock& block = blocks_.back();
  reserved_bytes_ += size;
  largest_reservation_ = std::max(largest_reservation_, size);
  spilled_bytes_ += block.is_spilled ? size : 0;
  left_ -= size;
  return block.memory.get() + (block.size - left_ - size);
}

}  // namespace pt2kit
