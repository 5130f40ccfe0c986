#pragma once

// Loops that Highway compiles for each instruction set, of which the best is chosen at run time. No array need be
// aligned.

#include <cstddef>
#include <vector>

#include "formats/numeric/element.h"

namespace pt2kit {

struct FloatMoments {
  float min = 0;
  float max = 0;
  double sum = 0;
  double squared_deviations = 0;
  uint64_t zeros = 0;
};

struct MatrixSizes {
  size_t rows = 0;
  size_t rank = 0;
  size_t columns = 0;
};

constexpr size_t kDifferencesSlack = 2;

struct VectorKernels {
  const char* target;
  /// Casts between signed floating formats of up to 32 bits, with the results of `cast_element`.
  void (*cast_floats)(NumberFormat from, const std::byte* in, NumberFormat to, std::byte* out, size_t count,
                      CastTally& tally);
  NonFinite (*count_non_finite)(NumberFormat format, const std::byte* values, size_t count);
  /// Of at least one float32. The sum is not finite if any value is not, and the rest is then meaningless.
  FloatMoments (*moments)(const float* values, size_t count);
  /// `out = left @ right` for row-major matrices. Each sum is taken in order, with no fused rounding.
  void (*multiply)(const float* left, const float* right, float* out, MatrixSizes sizes);
  /// `sums[i] = add_scaled(sums[i], scale, products[i])`. Returns the number that overflow.
  uint64_t (*add_products)(float* sums, float scale, const float* products, size_t count);
  /// Counts where `is_erased`, for elements of 1, 2 or 4 bytes.
  uint64_t (*count_erased)(const float* products, const float* sums, size_t width, const std::byte* before,
                           const std::byte* after, size_t count);
  /// Lists the words of 1, 2, 4 or 8 bytes that differ, and returns their number. `positions` needs room for `count`
  /// and the slack.
  size_t (*find_differences)(size_t width, const std::byte* a, const std::byte* b, size_t count, uint32_t* positions);
};

/// Those that this processor can run, best first.
std::vector<VectorKernels> supported_kernels();

/// The best, unless a test has assigned others.
VectorKernels& vector_kernels();

}  // namespace pt2kit
