#include "gpu/staging_pool.h"

#include <functional>
#include <utility>

#include "formats/support/fail.h"

namespace pt2kit {

uint64_t StagingPool::device_room() const {
  return std::max(accelerator_.free_bytes(), kHeadroomBytes) - kHeadroomBytes;
}

StagingBlock StagingPool::take(uint64_t least, uint64_t wanted) {
  const std::lock_guard lock(mutex_);
  for (const bool spilled : {false, true}) {
    for (const StagingBlock& block : blocks_) {
      if (block.is_spilled == spilled && block.size >= least && block.is_idle()) return block;
    }
  }
  has_grown_ = true;
  if (const uint64_t size = std::min(device_room(), wanted); size >= least)
    return blocks_.emplace_back(StagingBlock{accelerator_.allocate(size), size});
  // The host needs its memory too, and none of what is pinned can be swapped.
  const uint64_t pinnable = accelerator_.pinnable_bytes();
  if (const uint64_t size = std::min(pinnable / 2, wanted); size >= least)
    return blocks_.emplace_back(StagingBlock{accelerator_.allocate_pinned(size), size, true});
  fail_out_of_memory("the GPU has {} bytes free, of which {} are left to the server, and the host has {}",
                     accelerator_.free_bytes(), kHeadroomBytes, pinnable);
}

void StagingPool::keep_spare(const Staging& full) {
  const std::lock_guard lock(mutex_);
  if (!std::exchange(has_grown_, false)) return;
  // The end of a block is lost when a reservation does not fit it, and threads reserve in any order.
  const uint64_t spare = full.reserved_bytes() / 8 + 2 * full.largest_reservation();
  if (full.spare_bytes() < spare && spare <= device_room()) blocks_.push_back({accelerator_.allocate(spare), spare});
}

void StagingPool::free_idle() {
  const std::lock_guard lock(mutex_);
  std::erase_if(blocks_, std::mem_fn(&StagingBlock::is_idle));
}

}  // namespace pt2kit
