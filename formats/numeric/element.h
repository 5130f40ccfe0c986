#pragma once

// The rules for one element, shared by the CPU's loops and the GPU's kernels so that both give the same bits.

#include <cstdint>
#include <cstring>

#include "formats/tensor/dtype.h"

#ifdef __CUDACC__
#define PT2KIT_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define PT2KIT_HOST_DEVICE inline
#endif

namespace pt2kit {

constexpr uint32_t kFloatSign = 0x80000000U;
constexpr uint32_t kFloatInfinity = 0x7f800000U;
constexpr uint32_t kFloatMantissaBits = 23;
constexpr uint32_t kFloatBias = 127;
constexpr uint64_t kDoubleSign = uint64_t{1} << 63;
constexpr uint64_t kDoubleInfinity = uint64_t{0x7ff} << 52;

template <typename To, typename From>
PT2KIT_HOST_DEVICE To reinterpret_bits(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

PT2KIT_HOST_DEVICE bool is_float_format(NumberFormat format) { return format.encoding >= Encoding::ieee; }
PT2KIT_HOST_DEVICE uint64_t sign_bit(NumberFormat format) { return uint64_t{1} << (format.bytes * 8 - 1); }
PT2KIT_HOST_DEVICE uint64_t magnitude_bits(double value) { return reinterpret_bits<uint64_t>(value) & ~kDoubleSign; }
PT2KIT_HOST_DEVICE bool is_finite(double value) { return magnitude_bits(value) < kDoubleInfinity; }
PT2KIT_HOST_DEVICE bool is_nan(double value) { return magnitude_bits(value) > kDoubleInfinity; }
PT2KIT_HOST_DEVICE double magnitude(double value) { return reinterpret_bits<double>(magnitude_bits(value)); }

/// The bits of the largest finite value of a floating format.
PT2KIT_HOST_DEVICE uint64_t largest_code(NumberFormat format) {
  switch (format.encoding) {
    case Encoding::ieee: return sign_bit(format) - (uint64_t{1} << format.mantissa_bits) - 1;
    case Encoding::finite: return sign_bit(format) - 2;
    case Encoding::unsigned_zero: return sign_bit(format) - 1;
    default: return 0xfe;
  }
}

/// The bits of the float32 whose last place is the smallest subnormal of `format`. Adding it rounds to that place.
PT2KIT_HOST_DEVICE uint32_t subnormal_rounder(NumberFormat format) {
  return (kFloatBias - format.bias + kFloatMantissaBits - format.mantissa_bits + 1) << kFloatMantissaBits;
}

/// Widens a floating format of up to 32 bits to the bits of a float32, which is always exact.
PT2KIT_HOST_DEVICE uint32_t widen_to_float(uint32_t bits, NumberFormat format) {
  constexpr uint32_t kQuiet = 0x400000;
  constexpr uint32_t kPlainNan = kFloatInfinity | 1;
  if (format.encoding == Encoding::exponent_only)
    return bits == 0xff ? kPlainNan : bits == 0 ? kQuiet : bits << kFloatMantissaBits;
  const uint32_t shift = kFloatMantissaBits - format.mantissa_bits;
  if (format.bias == kFloatBias) return bits << shift;
  const auto sign_mask = static_cast<uint32_t>(sign_bit(format));
  if (format.encoding == Encoding::unsigned_zero && bits == sign_mask) return kPlainNan;
  const uint32_t sign = (bits & sign_mask) != 0 ? kFloatSign : 0;
  const uint32_t code = bits & (sign_mask - 1);
  if (code > largest_code(format)) {
    const uint32_t payload = (code & ((1U << format.mantissa_bits) - 1)) << shift;
    return sign | kFloatInfinity | payload | (payload != 0 ? kQuiet : 0);
  }
  if (code >> format.mantissa_bits != 0)
    return sign | ((code << shift) + ((kFloatBias - format.bias) << kFloatMantissaBits));
  const uint32_t rounder = subnormal_rounder(format);
  return sign | reinterpret_bits<uint32_t>(reinterpret_bits<float>(rounder + code) - reinterpret_bits<float>(rounder));
}

/// Rounds the bits of a finite, positive float32 to nearest even. The result may lie past `largest_code`.
PT2KIT_HOST_DEVICE uint32_t round_magnitude(uint32_t bits, NumberFormat format) {
  const uint32_t shift = kFloatMantissaBits - format.mantissa_bits;
  if (shift == 0) return bits;
  const uint32_t below_half = (1U << (shift - 1)) - 1;
  // With no mantissa, the last place is the implicit one: odd for every normal number.
  if (format.encoding == Encoding::exponent_only) return (bits + below_half + (bits >> shift != 0 ? 1 : 0)) >> shift;
  const uint32_t rebias = (kFloatBias - format.bias) << kFloatMantissaBits;
  if (rebias == 0 || bits >= rebias + (1U << kFloatMantissaBits)) {
    return (bits - rebias + below_half + ((bits >> shift) & 1)) >> shift;
  }
  const uint32_t rounder = subnormal_rounder(format);
  return reinterpret_bits<uint32_t>(reinterpret_bits<float>(bits) + reinterpret_bits<float>(rounder)) - rounder;
}

/// The NaN that PyTorch's vector code makes of a float32 NaN.
PT2KIT_HOST_DEVICE uint32_t narrow_nan(uint32_t bits, NumberFormat format) {
  if (format.bytes == 4) return bits;
  const auto sign_mask = static_cast<uint32_t>(sign_bit(format));
  if (format.bias == kFloatBias) return sign_mask * 2 - 1;
  if (format.encoding == Encoding::unsigned_zero) return sign_mask;
  const uint32_t sign = (bits & kFloatSign) != 0 ? sign_mask : 0;
  return sign | (format.bytes == 1 ? 0x7f : 0x7e00 | ((bits >> 13) & 0x3ff));
}

PT2KIT_HOST_DEVICE int64_t sign_extend(uint64_t bits, NumberFormat format) {
  return static_cast<int64_t>((bits ^ sign_bit(format)) - sign_bit(format));
}

// A GPU's conversions need not keep the sign and payload of a NaN, so the next two functions move a NaN's bits as x86
// does.
PT2KIT_HOST_DEVICE double float_to_double(uint32_t bits) {
  if ((bits & ~kFloatSign) <= kFloatInfinity) return reinterpret_bits<float>(bits);
  return reinterpret_bits<double>(uint64_t{bits & kFloatSign} << 32 | uint64_t{0xfff} << 51 |
                                  uint64_t{bits & 0x7fffff} << 29);
}

PT2KIT_HOST_DEVICE uint32_t double_to_float(double value) {
  if (!is_nan(value)) return reinterpret_bits<uint32_t>(static_cast<float>(value));
  const auto bits = reinterpret_bits<uint64_t>(value);
  return static_cast<uint32_t>((bits >> 32 & kFloatSign) | 0x7fc00000 | (bits >> 29 & 0x7fffff));
}

/// The value of any real element. Only 64-bit integers past 2^53 are rounded.
PT2KIT_HOST_DEVICE double to_double(uint64_t bits, NumberFormat format) {
  switch (format.encoding) {
    case Encoding::boolean: return bits != 0 ? 1 : 0;
    case Encoding::unsigned_integer: return static_cast<double>(bits);
    case Encoding::signed_integer: return static_cast<double>(sign_extend(bits, format));
    default:
      if (format.bytes == 8) return reinterpret_bits<double>(bits);
      return float_to_double(widen_to_float(static_cast<uint32_t>(bits), format));
  }
}

struct NonFinite {
  uint64_t nan = 0;
  uint64_t infinite = 0;
  uint64_t positive_infinite = 0;
};

/// What a cast did to its values.
struct CastTally {
  uint64_t nan = 0;
  /// The values that were clamped to the largest finite value. The caller decides whether that is allowed.
  uint64_t overflow = 0;
  uint64_t inexact = 0;  // With an integer or bool on either side, and not exactly representable.
  uint64_t flushed = 0;  // Not zero before, zero after.
  double max_error = 0;
  uint64_t infinite = 0;  // The infinities in the result, of either sign.
  uint64_t positive_infinite = 0;

  PT2KIT_HOST_DEVICE void merge(const CastTally& other) {
    nan += other.nan;
    infinite += other.infinite;
    positive_infinite += other.positive_infinite;
    overflow += other.overflow;
    inexact += other.inexact;
    flushed += other.flushed;
    if (other.max_error > max_error) max_error = other.max_error;
  }
};

/// Rounds to a floating format as PyTorch does: to nearest even, and from float64 by way of float32.
PT2KIT_HOST_DEVICE uint64_t round_to_format(double value, NumberFormat to, CastTally& tally) {
  if (is_nan(value)) ++tally.nan;
  if (!is_finite(value) && !is_nan(value) && to.encoding == Encoding::ieee) {
    ++tally.infinite;
    if (value > 0) ++tally.positive_infinite;
  }
  if (to.bytes == 8) return reinterpret_bits<uint64_t>(value);
  const uint32_t single = double_to_float(value);
  if (is_nan(value)) return narrow_nan(single, to);
  const bool negative = (single & kFloatSign) != 0 && to.encoding != Encoding::exponent_only;
  const uint64_t sign = negative ? sign_bit(to) : 0;
  if (!is_finite(value) && to.encoding == Encoding::ieee) return sign | (largest_code(to) + 1);
  uint64_t code = round_magnitude(single & ~kFloatSign, to);
  if (code > largest_code(to)) {
    ++tally.overflow;
    code = largest_code(to);
  }
  if (code != 0 || to.encoding != Encoding::unsigned_zero) code |= sign;
  const double result = to_double(code, to);
  if (result == 0 && value != 0) ++tally.flushed;
  if (is_finite(value) && magnitude(value - result) > tally.max_error) tally.max_error = magnitude(value - result);
  return code;
}

/// An integer of any width and sign.
struct WholeNumber {
  uint64_t magnitude = 0;
  bool negative = false;
  bool valid = true;
};

PT2KIT_HOST_DEVICE WholeNumber to_whole_number(uint64_t bits, NumberFormat format) {
  if (format.encoding == Encoding::boolean) return {bits != 0 ? 1U : 0U, false, true};
  if (format.encoding == Encoding::unsigned_integer) return {bits, false, true};
  if (format.encoding == Encoding::signed_integer) {
    const int64_t value = sign_extend(bits, format);
    return {value < 0 ? 0 - static_cast<uint64_t>(value) : static_cast<uint64_t>(value), value < 0, true};
  }
  const double value = to_double(bits, format);
  if (!(magnitude(value) < 0x1p64)) return {0, false, false};
  const auto whole = static_cast<uint64_t>(magnitude(value));
  return {whole, value < 0, static_cast<double>(whole) == magnitude(value)};
}

/// Casts one real element. The result's bits above the target's width are meaningless.
PT2KIT_HOST_DEVICE uint64_t cast_element(uint64_t bits, NumberFormat from, NumberFormat to, CastTally& tally) {
  if (is_float_format(from) && is_float_format(to)) return round_to_format(to_double(bits, from), to, tally);
  const WholeNumber number = to_whole_number(bits, from);
  if (is_float_format(to)) {
    CastTally rounding;
    const uint64_t code = round_to_format(to_double(bits, from), to, rounding);
    const WholeNumber back = to_whole_number(code, to);
    if (!back.valid || back.magnitude != number.magnitude || back.negative != number.negative) ++tally.inexact;
    return code;
  }
  uint64_t largest = number.negative ? 0 : sign_bit(to) * 2 - 1;
  if (to.encoding == Encoding::boolean) largest = number.negative ? 0 : 1;
  if (to.encoding == Encoding::signed_integer) largest = sign_bit(to) - (number.negative ? 0 : 1);
  if (!number.valid || number.magnitude > largest) ++tally.inexact;
  return number.negative ? 0 - number.magnitude : number.magnitude;
}

/// Calls `work` with a zero of the unsigned type of 1, 2, 4 or 8 bytes.
template <typename Work>
PT2KIT_HOST_DEVICE auto with_word(uint64_t bytes, const Work& work) {
  switch (bytes) {
    case 1: return work(uint8_t{});
    case 2: return work(uint16_t{});
    case 4: return work(uint32_t{});
    default: return work(uint64_t{});
  }
}

/// Reads element `index` of an array whose elements have 1, 2, 4 or 8 bytes and need not be aligned.
inline uint64_t load_element(const std::byte* array, size_t index, size_t bytes) {
  uint64_t bits = 0;
  switch (bytes) {
    case 1: memcpy(&bits, array + index, 1); break;
    case 2: memcpy(&bits, array + index * 2, 2); break;
    case 4: memcpy(&bits, array + index * 4, 4); break;
    default: memcpy(&bits, array + index * 8, 8);
  }
  return bits;
}

inline void store_element(std::byte* array, size_t index, size_t bytes, uint64_t bits) {
  switch (bytes) {
    case 1: memcpy(array + index, &bits, 1); break;
    case 2: memcpy(array + index * 2, &bits, 2); break;
    case 4: memcpy(array + index * 4, &bits, 4); break;
    default: memcpy(array + index * 8, &bits, 8);
  }
}

}  // namespace pt2kit
