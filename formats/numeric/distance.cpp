#include "formats/numeric/distance.h"

#include <algorithm>
#include <cmath>

#include "formats/io/buffer.h"
#include "formats/numeric/cast.h"
#include "formats/numeric/vector_kernels.h"

namespace pt2kit {
namespace {

constexpr size_t kDistanceBlock = 8192;  // A sum of this many squares stays accurate in float32.

/// Adds as many of the first elements as vectors take, and returns their number. That is none if float32 cannot hold
/// the values or their squares.
size_t add_by_vectors(DType dtype, const std::byte* before, const std::byte* after, size_t count, Distance& total) {
  constexpr float kLeastSum = 1e-25F;
  if (!is_floating(dtype) || dtype == DType::float64) return 0;
  if (dtype != DType::float32 && dtype != DType::bfloat16) {
    const size_t size = count * sizeof(float);
    const Buffer floats(2 * size);
    CastTally ignored;
    cast(dtype, before, DType::float32, floats.data(), count, ignored);
    cast(dtype, after, DType::float32, floats.data() + size, count, ignored);
    return add_by_vectors(DType::float32, floats.data(), floats.data() + size, count, total);
  }
  const size_t size = count * size_of(dtype);
  const SquareSums sums = vector_kernels().sum_squares(dtype == DType::bfloat16, before, after, size);
  const bool is_old_exact =
      sums.old > kLeastSum || (before[0] == std::byte{} && std::memcmp(before, before + 1, size - 1) == 0);
  if (!std::isfinite(sums.change + sums.old) || !is_old_exact || (sums.differ && sums.change < kLeastSum)) return 0;
  total.merge({sums.change, sums.old});
  return sums.bytes_done / size_of(dtype);
}

}  // namespace

Distance distance_between(DType dtype, const std::byte* before, const std::byte* after, size_t count) {
  if (is_complex(dtype)) return distance_between(component_of(dtype), before, after, 2 * count);
  const NumberFormat format = info(dtype).format;
  Distance total;
  for (size_t next = 0; next < count;) {
    const size_t end = std::min(count, next + kDistanceBlock);
    next += add_by_vectors(dtype, before + next * format.bytes, after + next * format.bytes, end - next, total);
    for (; next < end; ++next)
      total.add(load_element(before, next, format.bytes), load_element(after, next, format.bytes), format);
  }
  return total;
}

}  // namespace pt2kit
