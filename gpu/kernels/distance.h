#pragma once

#include "formats/numeric/distance.h"
#include "gpu/kernels/move.h"

namespace pt2kit {

PT2KIT_HOST_DEVICE void atomic_merge(Distance* total, const Distance& part) {
  atomic_add(&total->squared_change, part.squared_change);
  atomic_add(&total->squared_old, part.squared_old);
}

/// Does what `distance_between` does, from the words at a move's positions to its packed words. A move with no packed
/// words measures only the present values.
struct DistanceKernel {
  using Shared = Distance;

  Move move;
  NumberFormat format;
  Distance* total;

  template <typename Block>
  PT2KIT_HOST_DEVICE void run(const Block& block, Shared& shared) const {
    run_with_tally(block, shared, total, [&](ThreadPosition thread, Distance& own) {
      with_word(format.bytes, [&](auto word) {
        using Word = decltype(word);
        PT2KIT_DO_NOT_UNROLL
        for (uint32_t i = thread.index; i < move.count; i += thread.count) {
          const Word before = *reinterpret_cast<const Word*>(move.address_of(i));
          own.add(before, move.packed != nullptr ? reinterpret_cast<const Word*>(move.packed)[i] : before, format);
        }
      });
    });
  }
};

}  // namespace pt2kit
