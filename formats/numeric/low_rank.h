#pragma once

// The merging of a low-rank product into a weight. The CPU and the GPU's kernel share these rules.

#include "formats/numeric/element.h"
#include "formats/tensor/tensor.h"

namespace pt2kit {

/// Adds `scale * left @ right` to consecutive elements of a matrix. All addresses are in one memory space.
struct LowRankMerge {
  std::byte* values = nullptr;
  int64_t first_column = 0;  // The column of the first value, which belongs to the first row of `left`.
  int64_t count = 0;
  const float* left = nullptr;   // `rank` factors for each row that the values reach.
  const float* right = nullptr;  // `rank` rows of `columns` factors.
  int64_t rank = 0;
  int64_t columns = 0;
  float scale = 0;

  PT2KIT_HOST_DEVICE int64_t rows() const { return (first_column + count + columns - 1) / columns; }
};

struct MergeTally {
  CastTally cast;
  uint64_t erased = 0;  // Changes that rounding undid.
};

PT2KIT_HOST_DEVICE uint32_t float_magnitude_bits(float value) {
  return reinterpret_bits<uint32_t>(value) & ~kFloatSign;
}
PT2KIT_HOST_DEVICE bool is_float_nan(float value) { return float_magnitude_bits(value) > kFloatInfinity; }

/// Computes `base + scale * product`, rounded twice. Processors differ in the NaN that they make, so this function
/// chooses one.
PT2KIT_HOST_DEVICE float add_scaled(float base, float scale, float product, uint64_t& overflows) {
  constexpr uint32_t kQuietNan = 0x7fc00000;
  const float sum = base + scale * product;
  overflows += float_magnitude_bits(base) < kFloatInfinity && float_magnitude_bits(sum) == kFloatInfinity ? 1 : 0;
  if (!is_float_nan(sum)) return sum;
  return reinterpret_bits<float>(kQuietNan | (is_float_nan(base) ? reinterpret_bits<uint32_t>(base) : 0));
}

PT2KIT_HOST_DEVICE bool is_erased(float product, float sum, uint64_t bits_before, uint64_t bits_after) {
  return product != 0 && !is_float_nan(sum) && bits_before == bits_after;
}

/// The merge for a range of the matrix `left @ right`, with no addresses yet.
LowRankMerge low_rank_merge(const Tensor& right, float scale, Range range);
/// The elements of the left factor that a merge needs.
Range left_factors(const LowRankMerge& merge, Range range);

/// Sums in float32, in order of rank, and rounds once to `dtype`. `exact`, unless it is null, holds the values as
/// they were before they were rounded to `dtype`.
void merge_low_rank(DType dtype, const LowRankMerge& merge, const float* exact, MergeTally& tally);

}  // namespace pt2kit
