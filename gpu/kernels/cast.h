#pragma once

#include "gpu/kernels/block.h"

namespace pt2kit {

struct CastArguments {
  const std::byte* in;
  std::byte* out;
  uint32_t count;
  CastTally* tally;
  /// The values are those of this view of `in`, from the position `origin` on. A row-major view has the origin 0.
  StridedView view = {};
  int64_t origin = 0;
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
    const CastArguments& cast = arguments;
    const uint32_t groups =
        cast.view.axes == 0 && is_aligned(cast.in) && is_aligned(cast.out) ? cast.count / kGroup : 0;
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
        reinterpret_cast<To*>(cast.out)[i] =
            convert(reinterpret_cast<const From*>(cast.in)[cast.view.offset_of(cast.origin + i)], tally);
    });
  }
};

/// Counts the NaNs and infinities of floats that keep their dtype, as `tally_copied` does.
struct CountKernel {
  using Shared = CastTally;

  const std::byte* words;
  uint32_t count;
  NumberFormat format;
  CastTally* tally;

  template <typename Block>
  PT2KIT_HOST_DEVICE void run(const Block& block, Shared& shared) const {
    const uint64_t sign = format.encoding == Encoding::exponent_only ? 0 : uint64_t{1} << (8 * format.bytes - 1);
    const uint64_t largest = largest_code(format);
    run_with_tally(block, shared, tally, [&](ThreadPosition thread, CastTally& own) {
      with_word(format.bytes, [&](auto word) {
        for (uint32_t i = thread.index; i < count; i += thread.count) {
          const uint64_t bits = reinterpret_cast<const decltype(word)*>(words)[i];
          // Some formats use the bits of negative zero for NaN.
          if ((bits & ~sign) <= largest && bits != sign) continue;
          const double value = to_double(bits, format);
          if (is_finite(value)) continue;
          own.nan += is_nan(value) ? 1 : 0;
          own.infinite += is_nan(value) ? 0 : 1;
          own.positive_infinite += value > 0 ? 1 : 0;
        }
      });
    });
  }
};

}  // namespace pt2kit
