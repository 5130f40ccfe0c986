#include "formats/numeric/vector_kernels.h"

#include "formats/numeric/checksums.h"
#include "formats/numeric/low_rank.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>

// Highway compiles only the targets that are chosen below. A better target has a lower bit.
#ifndef HWY_DISABLED_TARGETS
#ifdef __x86_64__
#define HWY_DISABLED_TARGETS (HWY_SSSE3 | (HWY_AVX3 - 1))
#else
#define HWY_COMPILE_ONLY_STATIC
#endif
#endif
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "formats/numeric/vector_kernels.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace pt2kit::HWY_NAMESPACE {
namespace hn = hwy::HWY_NAMESPACE;

using Words = hn::ScalableTag<uint32_t>;
using Signed = hn::ScalableTag<int32_t>;
using Floats = hn::ScalableTag<float>;
using WordVector = hn::Vec<Words>;

HWY_INLINE WordVector words(uint64_t value) { return hn::Set(Words(), static_cast<uint32_t>(value)); }
HWY_INLINE auto as_floats(WordVector v) { return hn::BitCast(Floats(), v); }
// Compares magnitudes, whose top bit is clear. x86 has no unsigned comparison before AVX-512.
HWY_INLINE auto greater(WordVector a, WordVector b) {
  return hn::RebindMask(Words(), hn::Gt(hn::BitCast(Signed(), a), hn::BitCast(Signed(), b)));
}

template <typename T>
HWY_INLINE WordVector load_codes(const std::byte* in) {
  const auto codes = hn::LoadU(hn::Rebind<T, Words>(), reinterpret_cast<const T*>(in));
  if constexpr (sizeof(T) == 4) {
    return codes;
  } else {
    return hn::PromoteTo(Words(), codes);
  }
}

template <typename T>
HWY_INLINE void store_codes(WordVector codes, std::byte* out) {
  const hn::Rebind<T, Words> narrow;
  if constexpr (sizeof(T) == 4) {
    hn::StoreU(codes, narrow, reinterpret_cast<T*>(out));
  } else {
    hn::StoreU(hn::DemoteTo(narrow, hn::BitCast(Signed(), codes)), narrow, reinterpret_cast<T*>(out));
  }
}

// The next two functions mirror `widen_to_float` and `round_magnitude` for finite magnitudes. They round with integers
// because Highway's own demotions truncate on some targets.
HWY_INLINE WordVector widen_magnitudes(WordVector code, NumberFormat format) {
  const WordVector shifted = hn::ShiftLeftSame(code, static_cast<int>(kFloatMantissaBits - format.mantissa_bits));
  if (format.bias == kFloatBias) return shifted;
  const WordVector normal = hn::Add(shifted, words((kFloatBias - format.bias) << kFloatMantissaBits));
  const WordVector rounder = words(subnormal_rounder(format));
  const WordVector subnormal = hn::BitCast(Words(), hn::Sub(as_floats(hn::Add(rounder, code)), as_floats(rounder)));
  return hn::IfThenElse(greater(words(1U << format.mantissa_bits), code), subnormal, normal);
}

HWY_INLINE WordVector round_magnitudes(WordVector bits, NumberFormat format) {
  const auto shift = static_cast<int>(kFloatMantissaBits - format.mantissa_bits);
  if (shift == 0) return bits;
  const uint32_t rebias = (kFloatBias - format.bias) << kFloatMantissaBits;
  const WordVector odd = hn::And(hn::ShiftRightSame(bits, shift), words(1));
  const WordVector normal =
      hn::ShiftRightSame(hn::Add(hn::Add(bits, words((1U << (shift - 1)) - 1 - rebias)), odd), shift);
  if (rebias == 0) return normal;
  const WordVector rounder = words(subnormal_rounder(format));
  const WordVector subnormal = hn::Sub(hn::BitCast(Words(), hn::Add(as_floats(bits), as_floats(rounder))), rounder);
  return hn::IfThenElse(greater(words(rebias + (1U << kFloatMantissaBits)), bits), subnormal, normal);
}

HWY_NOINLINE void cast_one_by_one(NumberFormat from, const std::byte* in, NumberFormat to, std::byte* out, size_t count,
                                  CastTally& tally) {
  for (size_t i = 0; i < count; ++i) {
    store_element(out, i, to.bytes, cast_element(load_element(in, i, from.bytes), from, to, tally));
  }
}

/// Casts whole vectors as if every value were finite and in range. False, with no tally, if one was not.
template <typename From, typename To>
HWY_INLINE bool cast_ordinary(NumberFormat from, const std::byte* in, NumberFormat to, std::byte* out, size_t count,
                              CastTally& tally) {
  const WordVector zero = hn::Zero(Words());
  const WordVector sign_mask = words(sign_bit(from));
  const WordVector largest_in = words(largest_code(from));
  const WordVector largest_out = words(largest_code(to));
  WordVector special = zero;
  WordVector flushed = zero;
  auto max_error = hn::Zero(Floats());
  for (size_t i = 0; i < count; i += hn::Lanes(Words())) {
    const WordVector raw = load_codes<From>(in + i * sizeof(From));
    const WordVector code = hn::AndNot(sign_mask, raw);
    const WordVector value = widen_magnitudes(code, from);
    const WordVector rounded = round_magnitudes(value, to);
    special =
        hn::Or(special, hn::VecFromMask(Words(), hn::Or(greater(code, largest_in), greater(rounded, largest_out))));
    if (from.encoding == Encoding::unsigned_zero)
      special = hn::Or(special, hn::VecFromMask(Words(), hn::Eq(raw, sign_mask)));
    const auto vanished = hn::Eq(rounded, zero);
    flushed = hn::Sub(flushed, hn::VecFromMask(Words(), hn::AndNot(hn::Eq(code, zero), vanished)));
    max_error = hn::Max(max_error, hn::Abs(hn::Sub(as_floats(value), as_floats(widen_magnitudes(rounded, to)))));
    WordVector sign = hn::ShiftLeft<sizeof(To) * 8 - 1>(hn::ShiftRight<sizeof(From) * 8 - 1>(raw));
    if (to.encoding == Encoding::unsigned_zero) sign = hn::IfThenZeroElse(vanished, sign);
    store_codes<To>(hn::Or(rounded, sign), out + i * sizeof(To));
  }
  if (!hn::AllTrue(Words(), hn::Eq(special, zero))) return false;
  tally.flushed += hn::GetLane(hn::SumOfLanes(Words(), flushed));
  tally.max_error = std::max<double>(tally.max_error, hn::GetLane(hn::MaxOfLanes(Floats(), max_error)));
  return true;
}

template <typename From, typename To>
void cast_blocks(NumberFormat from, const std::byte* in, NumberFormat to, std::byte* out, size_t count,
                 CastTally& tally) {
  constexpr size_t kBlock = 512;  // One infinity sends a block of this size down the slow path.
  for (size_t done = 0; done < count;) {
    const size_t whole = std::min(kBlock, count - done) / hn::Lanes(Words()) * hn::Lanes(Words());
    const size_t size = whole == 0 ? count - done : whole;
    const std::byte* source = in + done * sizeof(From);
    std::byte* target = out + done * sizeof(To);
    if (whole == 0 || !cast_ordinary<From, To>(from, source, to, target, size, tally)) {
      cast_one_by_one(from, source, to, target, size, tally);
    }
    done += size;
  }
}

template <typename From>
void cast_from(NumberFormat from, const std::byte* in, NumberFormat to, std::byte* out, size_t count,
               CastTally& tally) {
  switch (to.bytes) {
    case 1: return cast_blocks<From, uint8_t>(from, in, to, out, count, tally);
    case 2: return cast_blocks<From, uint16_t>(from, in, to, out, count, tally);
    default: return cast_blocks<From, uint32_t>(from, in, to, out, count, tally);
  }
}

void cast_floats_for_target(NumberFormat from, const std::byte* in, NumberFormat to, std::byte* out, size_t count,
                            CastTally& tally) {
  switch (from.bytes) {
    case 1: return cast_from<uint8_t>(from, in, to, out, count, tally);
    case 2: return cast_from<uint16_t>(from, in, to, out, count, tally);
    default: return cast_from<uint32_t>(from, in, to, out, count, tally);
  }
}

template <typename T>
NonFinite count_non_finite_of(NumberFormat format, const std::byte* values, size_t count) {
  const hn::ScalableTag<T> tag;
  // A format without infinity has one NaN, apart from its sign.
  const bool single = format.encoding == Encoding::unsigned_zero || format.encoding == Encoding::exponent_only;
  const auto only_nan =
      hn::Set(tag, static_cast<T>(format.encoding == Encoding::unsigned_zero ? sign_bit(format) : 0xff));
  const auto magnitude_mask = hn::Set(tag, static_cast<T>(sign_bit(format) - 1));
  const auto last_number =
      hn::Set(tag, static_cast<T>(largest_code(format) + (format.encoding == Encoding::ieee ? 1 : 0)));
  const auto at = [&](size_t i) HWY_ATTR { return hn::LoadU(tag, reinterpret_cast<const T*>(values) + i); };
  const size_t lanes = hn::Lanes(tag);
  const auto last_finite = hn::Set(tag, static_cast<T>(largest_code(format)));
  NonFinite found;
  size_t i = 0;
  // A block nearly always has no NaN or infinity, and its largest magnitude shows that faster than a count does.
  for (constexpr size_t kVectors = 16; !single && i + kVectors * lanes <= count; i += kVectors * lanes) {
    auto largest = hn::Zero(tag);
    for (size_t k = 0; k < kVectors; ++k) largest = hn::Max(largest, hn::And(at(i + k * lanes), magnitude_mask));
    if (!hn::AllFalse(tag, hn::Gt(largest, last_finite))) break;
  }
  for (; i + lanes <= count; i += lanes) {
    const auto magnitude = hn::And(at(i), magnitude_mask);
    found.nan += hn::CountTrue(tag, single ? hn::Eq(at(i), only_nan) : hn::Gt(magnitude, last_number));
    if (format.encoding != Encoding::ieee) continue;
    found.infinite += hn::CountTrue(tag, hn::Eq(magnitude, last_number));
    found.positive_infinite += hn::CountTrue(tag, hn::Eq(at(i), last_number));
  }
  for (; i < count; ++i) {
    const double value = to_double(load_element(values, i, sizeof(T)), format);
    if (!is_finite(value)) ++(is_nan(value) ? found.nan : found.infinite);
    if (!is_finite(value) && value > 0) ++found.positive_infinite;
  }
  return found;
}

NonFinite count_non_finite_for_target(NumberFormat format, const std::byte* values, size_t count) {
  switch (format.bytes) {
    case 1: return count_non_finite_of<int8_t>(format, values, count);
    case 2: return count_non_finite_of<int16_t>(format, values, count);
    case 4: return count_non_finite_of<int32_t>(format, values, count);
    default: return count_non_finite_of<int64_t>(format, values, count);
  }
}

/// Adds to two vectors' width of `kRows` rows. `panel` holds that width of each row of the right matrix.
template <size_t kRows>
HWY_INLINE void multiply_block(const float* left, const float* panel, size_t depth, float* out, MatrixSizes sizes,
                               bool starts) {
  const Floats tag;
  const size_t lanes = hn::Lanes(tag);
  const auto start = [&](size_t row, size_t half) HWY_ATTR {
    return starts || row >= kRows ? hn::Zero(tag) : hn::LoadU(tag, out + row * sizes.columns + half * lanes);
  };
  // The sums are named one by one, since a vector's size may be unknown to the compiler.
  auto a0 = start(0, 0), a1 = start(0, 1), b0 = start(1, 0),
       b1 = start(1, 1);  // NOLINT(readability-isolate-declaration)
  auto c0 = start(2, 0), c1 = start(2, 1), d0 = start(3, 0),
       d1 = start(3, 1);  // NOLINT(readability-isolate-declaration)
  for (size_t k = 0; k < depth; ++k) {
    const auto first = hn::Load(tag, panel + 2 * k * lanes);
    const auto second = hn::Load(tag, panel + (2 * k + 1) * lanes);
    const auto add = [&](size_t row, auto& low, auto& high) HWY_ATTR {
      if (row >= kRows) return;
      const auto factor = hn::Set(tag, left[row * sizes.rank + k]);
      low = hn::Add(low, hn::Mul(factor, first));
      high = hn::Add(high, hn::Mul(factor, second));
    };
    add(0, a0, a1), add(1, b0, b1), add(2, c0, c1), add(3, d0, d1);
  }
  const auto store = [&](size_t row, auto low, auto high) HWY_ATTR {
    if (row >= kRows) return;
    hn::StoreU(low, tag, out + row * sizes.columns);
    hn::StoreU(high, tag, out + row * sizes.columns + lanes);
  };
  store(0, a0, a1), store(1, b0, b1), store(2, c0, c1), store(3, d0, d1);
}

void multiply_for_target(const float* left, const float* right, float* out, MatrixSizes sizes) {
  // Rows of the right matrix lie a power of two apart, and would push each other out of the first cache.
  HWY_ALIGN_MAX std::array<float, 4096> panel;  // NOLINT(cppcoreguidelines-pro-type-member-init)
  const size_t width = 2 * hn::Lanes(Floats());
  size_t j = 0;
  for (; j + width <= sizes.columns; j += width) {
    for (size_t done = 0; done < sizes.rank; done += panel.size() / width) {
      const size_t depth = std::min(panel.size() / width, sizes.rank - done);
      for (size_t k = 0; k < depth; ++k)
        std::memcpy(&panel[k * width], right + (done + k) * sizes.columns + j, width * sizeof(float));
      size_t row = 0;
      for (; row + 4 <= sizes.rows; row += 4)
        multiply_block<4>(left + row * sizes.rank + done, panel.data(), depth, out + row * sizes.columns + j, sizes,
                          done == 0);
      for (; row < sizes.rows; ++row)
        multiply_block<1>(left + row * sizes.rank + done, panel.data(), depth, out + row * sizes.columns + j, sizes,
                          done == 0);
    }
  }
  for (size_t row = 0; row < sizes.rows; ++row) {
    for (size_t column = j; column < sizes.columns; ++column) {
      float sum = 0;
      for (size_t k = 0; k < sizes.rank; ++k) sum += left[row * sizes.rank + k] * right[k * sizes.columns + column];
      out[row * sizes.columns + column] = sum;
    }
  }
}

uint64_t add_products_for_target(float* sums, float scale, const float* products, size_t count) {
  const Floats tag;
  uint64_t overflows = 0;
  size_t i = 0;
  for (; i + hn::Lanes(tag) <= count; i += hn::Lanes(tag)) {
    const auto sum = hn::Add(hn::LoadU(tag, sums + i), hn::Mul(hn::Set(tag, scale), hn::LoadU(tag, products + i)));
    if (!hn::AllTrue(tag, hn::Lt(hn::Abs(sum), as_floats(words(kFloatInfinity))))) break;
    hn::StoreU(sum, tag, sums + i);
  }
  for (; i < count; ++i) sums[i] = add_scaled(sums[i], scale, products[i], overflows);
  return overflows;
}

template <typename T>
uint64_t count_erased_of(const float* products, const float* sums, const std::byte* before, const std::byte* after,
                         size_t count) {
  const Floats tag;
  uint64_t erased = 0;
  size_t i = 0;
  for (; i + hn::Lanes(tag) <= count; i += hn::Lanes(tag)) {
    const auto sum = hn::LoadU(tag, sums + i);
    const auto changes = hn::AndNot(hn::Eq(hn::LoadU(tag, products + i), hn::Zero(tag)), hn::Eq(sum, sum));
    const auto stays = hn::Eq(load_codes<T>(before + i * sizeof(T)), load_codes<T>(after + i * sizeof(T)));
    erased += hn::CountTrue(tag, hn::And(changes, hn::RebindMask(tag, stays)));
  }
  for (; i < count; ++i)
    erased +=
        is_erased(products[i], sums[i], load_element(before, i, sizeof(T)), load_element(after, i, sizeof(T))) ? 1 : 0;
  return erased;
}

uint64_t count_erased_for_target(const float* products, const float* sums, size_t width, const std::byte* before,
                                 const std::byte* after, size_t count) {
  switch (width) {
    case 1: return count_erased_of<uint8_t>(products, sums, before, after, count);
    case 2: return count_erased_of<uint16_t>(products, sums, before, after, count);
    default: return count_erased_of<uint32_t>(products, sums, before, after, count);
  }
}

/// The sum of `value - center`, or of its square, in float64.
template <bool kSquare>
HWY_INLINE double sum_about(double center, const float* values, size_t count) {
  size_t i = 0;
  double total = 0;
#if HWY_HAVE_FLOAT64
  const hn::ScalableTag<double> doubles;
  const size_t lanes = hn::Lanes(doubles);
  const auto term = [&](size_t at) HWY_ATTR {
    const auto wide = hn::PromoteTo(doubles, hn::LoadU(hn::Rebind<float, decltype(doubles)>(), values + at));
    const auto offset = hn::Sub(wide, hn::Set(doubles, center));
    return kSquare ? hn::Mul(offset, offset) : offset;
  };
  auto sum = hn::Zero(doubles);
  for (; i + 4 * lanes <= count; i += 4 * lanes) {
    sum = hn::Add(sum, hn::Add(hn::Add(term(i), term(i + lanes)), hn::Add(term(i + 2 * lanes), term(i + 3 * lanes))));
  }
  total = hn::GetLane(hn::SumOfLanes(doubles, sum));
#endif
  for (; i < count; ++i) total += (values[i] - center) * (kSquare ? values[i] - center : 1);
  return total;
}

FloatMoments moments_for_target(const float* values, size_t count) {
  FloatMoments out;
  auto low = hn::Set(Floats(), values[0]);
  auto high = low;
  size_t i = 0;
  for (; i + hn::Lanes(Floats()) <= count; i += hn::Lanes(Floats())) {
    const auto vector = hn::LoadU(Floats(), values + i);
    low = hn::Min(low, vector);
    high = hn::Max(high, vector);
    out.zeros += hn::CountTrue(Floats(), hn::Eq(vector, hn::Zero(Floats())));
  }
  out.min = hn::GetLane(hn::MinOfLanes(Floats(), low));
  out.max = hn::GetLane(hn::MaxOfLanes(Floats(), high));
  for (; i < count; ++i) {
    out.min = std::min(out.min, values[i]);
    out.max = std::max(out.max, values[i]);
    out.zeros += values[i] == 0 ? 1 : 0;
  }
  out.sum = sum_about<false>(0, values, count);
  out.squared_deviations = sum_about<true>(out.sum / static_cast<double>(count), values, count);
  return out;
}

#include "formats/numeric/change_kernels-inl.h"
#include "formats/numeric/distance_kernels-inl.h"
#include "formats/numeric/quantize_kernels-inl.h"

VectorKernels kernels_for_target() {
  return {.target = hwy::TargetName(HWY_TARGET),
          .cast_floats = cast_floats_for_target,
          .count_non_finite = count_non_finite_for_target,
          .moments = moments_for_target,
          .multiply = multiply_for_target,
          .add_products = add_products_for_target,
          .count_erased = count_erased_for_target,
          .find_differences = differences_for_target,
          .sum_tensor_terms = sum_tensor_terms_for_target,
          .sum_memory_terms = sum_memory_terms_for_target,
          .extremes = extremes_for_target,
          .map_values = map_values_for_target,
          .encode_e4m3 = encode_e4m3_for_target,
          .group_peaks = group_peaks_for_target,
          .scale_groups = scale_groups_for_target,
          .encode_e2m1 = encode_e2m1_for_target,
          .widen_bfloat16 = widen_bfloat16_for_target,
          .narrow_codes = narrow_codes_for_target,
          .widen_codes = widen_codes_for_target,
          .deviation = deviation_for_target,
          .sum_squares = sum_squares_for_target};
}

}  // namespace pt2kit::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace pt2kit {

// pt2kit chooses the instruction set itself. Highway's own dispatch lives in its shared library, which in version 1.0
// calibrates a timer when it is loaded. A small `inspect` takes 19 ms with that library, and 13 ms without.
std::vector<VectorKernels> supported_kernels() {
  std::vector<VectorKernels> all;
#if HWY_ARCH_X86_64
  [[maybe_unused]] const bool sse4 =
      __builtin_cpu_supports("sse4.2") && __builtin_cpu_supports("pclmul") && __builtin_cpu_supports("aes");
  [[maybe_unused]] const bool avx2 =
      sse4 && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi2") && __builtin_cpu_supports("fma");
#if HWY_TARGETS & HWY_AVX3
  if (avx2 && __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512bw")) {
    all.push_back(N_AVX3::kernels_for_target());
  }
#endif
#if HWY_TARGETS & HWY_AVX2
  if (avx2) all.push_back(N_AVX2::kernels_for_target());
#endif
#if HWY_TARGETS & HWY_SSE4
  if (sse4) all.push_back(N_SSE4::kernels_for_target());
#endif
#endif
  all.push_back(HWY_STATIC_DISPATCH(kernels_for_target)());
  return all;
}

VectorKernels& vector_kernels() {
  static VectorKernels chosen = supported_kernels().front();
  return chosen;
}

}  // namespace pt2kit
#endif
