#pragma once

#include <array>
#include <cstddef>
#include <vector>

#include "formats/numeric/element.h"

namespace pt2kit {

/// Magnitudes are counted by their float32 exponent field. The ends also take what float32 cannot hold.
constexpr size_t kMagnitudeBins = 256;

PT2KIT_HOST_DEVICE uint32_t magnitude_bin(double finite_value) {
  const int64_t bin = static_cast<int64_t>(magnitude_bits(finite_value) >> 52) - 1023 + kFloatBias;
  return static_cast<uint32_t>(bin < 0 ? 0 : bin > 255 ? 255 : bin);
}

/// A key that sorts as the element's value does, and keeps 64-bit integers exact.
PT2KIT_HOST_DEVICE uint64_t order_key(uint64_t bits, NumberFormat format) {
  if (format.encoding == Encoding::boolean) return bits != 0 ? 1 : 0;
  if (format.encoding == Encoding::unsigned_integer) return bits;
  if (format.encoding == Encoding::signed_integer)
    return static_cast<uint64_t>(sign_extend(bits, format)) ^ kDoubleSign;
  const double value = to_double(bits, format);
  return value < 0 ? ~reinterpret_bits<uint64_t>(value) : magnitude_bits(value) | kDoubleSign;
}

/// The floating value that `order_key` gave this key.
inline double float_of_key(uint64_t key) {
  return reinterpret_bits<double>((key & kDoubleSign) != 0 ? key ^ kDoubleSign : ~key);
}

/// Counts, extremes and moments. All but the first three counts cover the finite values alone.
struct Moments {
  uint64_t nan = 0;
  uint64_t positive_infinity = 0;
  uint64_t negative_infinity = 0;
  uint64_t finite = 0;
  uint64_t zeros = 0;
  uint64_t min_key = ~uint64_t{0};
  uint64_t max_key = 0;
  double mean = 0;
  double squared_deviations = 0;

  /// Chan's pairwise update, which stays accurate when the mean is far larger than the deviation.
  PT2KIT_HOST_DEVICE void merge(const Moments& other) {
    nan += other.nan;
    positive_infinity += other.positive_infinity;
    negative_infinity += other.negative_infinity;
    if (other.finite == 0) return;
    const double share = static_cast<double>(other.finite) / static_cast<double>(finite + other.finite);
    const double shift = other.mean - mean;
    squared_deviations +=
        other.squared_deviations + (finite == 0 ? 0 : shift * shift * static_cast<double>(finite) * share);
    mean = is_finite(shift) ? mean + shift * share : mean * (1 - share) + other.mean * share;
    finite += other.finite;
    zeros += other.zeros;
    if (other.min_key < min_key) min_key = other.min_key;
    if (other.max_key > max_key) max_key = other.max_key;
  }

  /// Adds `times` copies of an element, and returns its value.
  PT2KIT_HOST_DEVICE double add(uint64_t bits, NumberFormat format, uint64_t times) {
    const double value = to_double(bits, format);
    if (is_finite(value)) {
      const uint64_t key = order_key(bits, format);
      merge({0, 0, 0, times, value == 0 ? times : 0, key, key, value, 0});
    } else {
      (is_nan(value) ? nan : value > 0 ? positive_infinity : negative_infinity) += times;
    }
    return value;
  }
};

struct Summary {
  Moments moments;
  std::array<uint64_t, kMagnitudeBins> magnitudes{};  // The histogram of the finite values that are not zero.

  void merge(const Summary& other);
};

/// Summarizes fewer than 2^32 values of one real dtype, a block at a time.
class Summarizer {
 public:
  /// `expected_count` chooses the method and does not change the result.
  Summarizer(DType dtype, size_t expected_count);
  /// `values` must be aligned to its dtype.
  void add(const std::byte* values, size_t count);
  Summary finish();

 private:
  void add_element(uint64_t bits, uint64_t times);
  void add_floats(const float* values, size_t count);

  DType dtype_;
  NumberFormat format_;
  std::vector<uint32_t> occurrences_;  // The count of each bit pattern. This is used for many values of a small type.
  Summary summary_;
};

}  // namespace pt2kit
