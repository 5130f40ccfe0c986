#pragma once

// Loops that Highway compiles for each instruction set, of which the best is chosen at run time. No array need be
// aligned.

#include <cstddef>
#include <vector>

#include <algorithm>
#include <limits>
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

struct Extremes {
  float min = std::numeric_limits<float>::infinity();
  float max = -std::numeric_limits<float>::infinity();
  bool is_finite = true;

  void merge(const Extremes& other) {
    *this = {std::min(min, other.min), std::max(max, other.max), is_finite && other.is_finite};
  }
};

/// `clamp(round((x + shift) * factor + before) + after)`, with each operation rounded to float32. Adding -0 changes no
/// value, not even -0.
struct ValueMap {
  float shift = -0.0F;
  float factor = 1;
  bool divides = false;  // Whether to divide by the factor instead.
  float before = -0.0F;
  bool rounds = false;  // Whether to round to a whole number.
  float after = -0.0F;
  float low = -std::numeric_limits<float>::infinity();
  float high = std::numeric_limits<float>::infinity();
};

/// How far some values are from those that they stand for.
struct Deviation {
  float largest = 0;
  double squares = 0;
  double squares_of_exact = 0;
};

/// The sums of the squares of old values and of their changes, in float32.
struct SquareSums {
  size_t bytes_done = 0;  // Only whole vectors are taken.
  float change = 0;
  float old = 0;
  bool differ = false;
};

constexpr size_t kDifferencesSlack = 2;

struct VectorKernels {
  const char* target;
  /// Casts between signed floating formats of up to 32 bits, with the results of `cast_element`.
  void (*cast_floats)(NumberFormat from, const std::byte* in, NumberFormat to, std::byte* out, size_t count,
                      CastTally& tally);
  NonFinite (*count_non_finite)(NumberFormat format, const std::byte* values, size_t count);
  /// The moments of at least one float32. The sum is not finite if any value is not, and the other figures are then
  /// meaningless.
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
  /// The sum of `tensor_checksum_term` over consecutive words of 1, 2, 4 or 8 bytes.
  uint64_t (*sum_tensor_terms)(size_t width, const std::byte* words, size_t count, uint64_t first_position);
  /// The sum of `memory_checksum_term` over consecutive words of 4 bytes.
  uint64_t (*sum_memory_terms)(const std::byte* cells, size_t count, uint32_t first_cell);
  Extremes (*extremes)(const float* values, size_t count);
  /// Applies a map to finite values. `out` may be `in`.
  void (*map_values)(const ValueMap& map, const float* in, float* out, size_t count);
  /// Applies a map with no shift or rounding, casts to float8_e4m3fn, and gives each code times `scale`, all in one
  /// pass.
  void (*encode_e4m3)(const ValueMap& map, float scale, const float* in, std::byte* codes, float* decoded,
                      size_t count);
  /// The largest magnitude in each of `count` groups of 16 or 32 values. It is a NaN if the group has one.
  void (*group_peaks)(const float* values, size_t group, float* peaks, size_t count);
  /// Multiplies or divides each such group by its factor. `count` counts values, and `out` may be `in`.
  void (*scale_groups)(const float* in, const float* factors, size_t group, bool divides, float* out, size_t count);
  /// Rounds an even number of values to floats of four bits, in place, and packs their codes. A NaN becomes 0.
  void (*encode_e2m1)(float* values, std::byte* codes, size_t count);
  /// Widens bfloat16 to float32. Unlike a cast, it counts nothing.
  void (*widen_bfloat16)(const uint16_t* in, float* out, size_t count);
  /// These two convert between bytes and floats that are whole numbers in a byte's range.
  void (*narrow_codes)(const float* in, std::byte* out, size_t count);
  void (*widen_codes)(const std::byte* in, bool is_signed, float* out, size_t count);
  Deviation (*deviation)(const float* exact, const float* found, size_t count);
  /// The square sums of two arrays of float32 or bfloat16, of `size` bytes each.
  SquareSums (*sum_squares)(bool is_bfloat16, const std::byte* before, const std::byte* after, size_t size);
};

/// The sets of kernels that this processor can run, best first.
std::vector<VectorKernels> supported_kernels();

/// The best set of kernels, unless a test has assigned another.
VectorKernels& vector_kernels();

}  // namespace pt2kit
