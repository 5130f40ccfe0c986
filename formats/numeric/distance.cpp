#include "formats/numeric/distance.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "formats/numeric/cast.h"
#include "formats/numeric/vector_kernels.h"

namespace pt2kit {
namespace {

constexpr size_t kDistanceBlock = 2048;  // Sums of this many stay accurate in float32.
using FloatBlock = std::array<float, kDistanceBlock>;

const float* as_float_block(DType dtype, const std::byte* values, size_t count, FloatBlock& room) {
  if (dtype == DType::float32) return reinterpret_cast<const float*>(values);
  CastTally ignored;
  dtype == DType::bfloat16
      ? vector_kernels().widen_bfloat16(reinterpret_cast<const uint16_t*>(values), room.data(), count)
      : cast(dtype, values, DType::float32, reinterpret_cast<std::byte*>(room.data()), count, ignored);
  return room.data();
}

/// Nothing if float32 cannot hold the values or their squares.
std::optional<Distance> quick_distance(DType dtype, const std::byte* before, const std::byte* after, size_t count) {
  constexpr double kLeastSum = 1e-25;
  if (!is_floating(dtype) || dtype == DType::float64) return std::nullopt;
  std::array<FloatBlock, 2> room;  // NOLINT(cppcoreguidelines-pro-type-member-init): it is written before it is read.
  const Deviation found = vector_kernels().deviation(as_float_block(dtype, before, count, room[0]),
                                                     as_float_block(dtype, after, count, room[1]), count);
  const size_t size = count * size_of(dtype);
  const bool is_old_exact = found.squares_of_exact > kLeastSum ||
                            (before[0] == std::byte{} && std::memcmp(before, before + 1, size - 1) == 0);
  const bool is_exact = std::isfinite(found.squares + found.squares_of_exact) && is_old_exact &&
                        (found.largest == 0 || found.squares > kLeastSum);
  return is_exact ? std::optional(Distance{found.squares, found.squares_of_exact}) : std::nullopt;
}

}  // namespace

Distance distance_between(DType dtype, const std::byte* before, const std::byte* after, size_t count) {
  if (is_complex(dtype)) return distance_between(component_of(dtype), before, after, 2 * count);
  const NumberFormat format = info(dtype).format;
  Distance total;
  for (size_t first = 0; first < count; first += kDistanceBlock) {
    const size_t end = std::min(count, first + kDistanceBlock);
    if (const auto quick =
            quick_distance(dtype, before + first * format.bytes, after + first * format.bytes, end - first)) {
      total.merge(*quick);
      continue;
    }
    for (size_t i = first; i < end; ++i)
      total.add(load_element(before, i, format.bytes), load_element(after, i, format.bytes), format);
  }
  return total;
}

}  // namespace pt2kit
