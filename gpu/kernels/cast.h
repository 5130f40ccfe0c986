#pragma once

#include "gpu/kernels/block.h"

namespace pt2kit {

struct CastArguments {
  const std::byte* in;
  std::byte* out;
  uint32_t count;
  CastTally* tally;
};

/// Casts an array, and counts what overflows or is NaN.
template <DType kFrom, DType kTo>
struct CastKernel {
  using Shared = CastTally;
  using From = WordOf<kFrom>;
  using To = WordOf<kTo>;
  /// A group is one access in the narrow dtype, and several in the wide dtype.
  static constexpr uint32_t kGroup = kAccessBytes / (sizeof(From) < sizeof(To) ? sizeof(From) : sizeof(To));

  CastArguments arguments;

  PT2KIT_HOST_DEVICE static To convert(From bits, CastTally& tally) {
    constexpr NumberFormat kFromFormat = kFormatOf<kFrom>;
    constexpr NumberFormat kToFormat = kFormatOf<kTo>;
    return static_cast<To>(cast_element(bits, kFromFormat, kToFormat, tally));
  }

  template <typename Block>
  PT2KIT_HOST_DEVICE void run(const Block& block, Shared& shared) const {
    const CastArguments cast = arguments;
    const uint32_t groups = is_aligned(cast.in) && is_aligned(cast.out) ? cast.count / kGroup : 0;
    run_with_tally(block, shared, cast.tally, [&](ThreadPosition thread, CastTally& tally) {
      PT2KIT_DO_NOT_UNROLL
      for (uint32_t group = thread.index; group < groups; group += thread.count) {
        const auto inputs = reinterpret_cast<const Group<From, kGroup>*>(cast.in)[group];
        Group<To, kGroup> outputs = {};
        PT2KIT_UNROLL
        for (uint32_t i = 0; i < kGroup; ++i) outputs.put(i, convert(inputs.at(i), tally));
        reinterpret_cast<Group<To, kGroup>*>(cast.out)[group] = outputs;
      }
      PT2KIT_DO_NOT_UNROLL
      for (uint32_t i = groups * kGroup + thread.index; i < cast.count; i += thread.count)
        reinterpret_cast<To*>(cast.out)[i] = convert(reinterpret_cast<const From*>(cast.in)[i], tally);
    });
  }
};

}  // namespace pt2kit
