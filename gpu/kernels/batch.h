#pragma once

#include "gpu/kernels/block.h"

// NOLINTBEGIN(modernize-avoid-c-arrays): std::array is not usable in device code.
namespace pt2kit {

/// One task of a batch, and the blocks of the grid that run it.
template <typename Body>
struct BatchEntry {
  uint32_t first_block;
  uint32_t blocks;
  Body body;
};

/// A block, as a task sees it that has only some blocks of the grid.
template <typename Block>
struct BlockOfTask {
  const Block& block;
  uint32_t index;
  uint32_t count;

  template <typename Phase>
  PT2KIT_HOST_DEVICE void each(const Phase& phase) const {
    block.each(phase);
  }
};

/// Runs a table of tasks in one launch. The tasks must not depend on each other.
template <typename Body>
struct BatchKernel {
  using Entry = BatchEntry<Body>;

  struct Shared {
    /// The task's arguments lie in shared memory, where the compiler knows that the task's stores do not change them.
    alignas(Entry) std::byte entry[sizeof(Entry)];
    typename Body::Shared own;
  };

  const Entry* table;
  uint32_t count;

  template <typename Block>
  PT2KIT_HOST_DEVICE void run(const Block& block, Shared& shared) const {
    uint32_t low = 0;
    for (uint32_t high = count; high - low > 1;) {
      const uint32_t middle = (low + high) / 2;
      if (table[middle].first_block <= block.index) {
        low = middle;
      } else {
        high = middle;
      }
    }
    block.each([&](uint32_t thread) {
      for (uint32_t i = thread; i < sizeof(Entry); i += kBlockThreads)
        shared.entry[i] = reinterpret_cast<const std::byte*>(table + low)[i];
    });
    const Entry& entry = *reinterpret_cast<const Entry*>(shared.entry);
    entry.body.run(BlockOfTask<Block>{block, block.index - entry.first_block, entry.blocks}, shared.own);
  }
};

}  // namespace pt2kit
// NOLINTEND(modernize-avoid-c-arrays)
