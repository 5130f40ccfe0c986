#include "gpu/staging_pool.h"

#include <functional>
#include <utility>

#include "formats/support/fail.h"

namespace pt2kit {

uint64_t StagingPool::device_room() const {
  return std::max(accelerator_.free_bytes(), kHeadroomBytes) - kHeadroomBytes;
}

const StagingBlock* StagingPool::find_idle(bool is_spilled, uint64_t least) const {
  const auto found = std::ranges::find_if(blocks_, [&](const StagingBlock& block) {
    return block.is_spilled == is_spilled && block.size >= least && block.is_idle();
  });
  return found == blocks_.end() ? nullptr : &*found;
}

// The allocation can fail though the GPU has just reported room, since the server allocates too.
bool StagingPool::try_to_grow(uint64_t size) {
  try {
    blocks_.push_back({accelerator_.allocate(size), size});
    return true;
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::out_of_memory) throw;
    return false;
  }
}

StagingBlock StagingPool::take(uint64_t least, uint64_t wanted) {
  const std::lock_guard lock(mutex_);
  if (const StagingBlock* block = find_idle(false, least)) return *block;
  if (const uint64_t size = std::min(device_room(), wanted); size >= least && try_to_grow(size)) {
    has_grown_ = true;
    return blocks_.back();
  }
  if (const StagingBlock* block = find_idle(true, least)) return *block;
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
  if (full.spare_bytes() < spare && spare <= device_room()) try_to_grow(spare);
}

void StagingPool::free_idle() {
  const std::lock_guard lock(mutex_);
  std::erase_if(blocks_, std::mem_fn(&StagingBlock::is_idle));
}

}  // namespace pt2kit
