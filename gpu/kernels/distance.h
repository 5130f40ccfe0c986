#pragma once

#include "formats/numeric/distance.h"
#include "gpu/kernels/block.h"

namespace pt2kit {

PT2KIT_HOST_DEVICE void atomic_merge(Distance* total, const Distance& part) {
  atomic_add(&total->squared_change, part.squared_change);
  atomic_add(&total->squared_old, part.squared_old);
}

/// Does what `distance_between` does, for words of one format.
struct DistanceKernel {
  using Shared = Distance;

  const std::byte* before;
  const std::byte* after;
  uint32_t count;
  NumberFormat format;
  Distance* total;

  template <typename Block>
  PT2KIT_HOST_DEVICE void run(const Block& block, Shared& shared) const {
    run_with_tally(block, shared, total, [&](ThreadPosition thread, Distance& own) {
      with_word(format.bytes, [&](auto word) {
        using Word = decltype(word);
        for (uint32_t i = thread.index; i < count; i += thread.count)
          own.add(reinterpret_cast<const Word*>(before)[i], reinterpret_cast<const Word*>(after)[i], format);
      });
    });
  }
};

}  // namespace pt2kit
