#include "formats/numeric/low_rank.h"

#include <algorithm>

#include "formats/io/buffer.h"
#include "formats/numeric/cast.h"
#include "formats/numeric/vector_kernels.h"

namespace pt2kit {

LowRankMerge low_rank_merge(const Tensor& right, float scale, Range range) {
  const int64_t columns = row_length_of(right.shape);
  return {.first_column = range.first % columns,
          .count = range.count,
          .rank = right.shape.at(0),
          .columns = columns,
          .scale = scale};
}

Range left_factors(const LowRankMerge& merge, Range range) {
  return {range.first / merge.columns * merge.rank, merge.rows() * merge.rank};
}

void merge_low_rank(DType dtype, const LowRankMerge& merge, const float* exact, MergeTally& tally) {
  const Buffer sum_row(bytes_of(merge.columns, DType::float32));
  const Buffer product_row(sum_row.size());
  const Buffer before(bytes_of(merge.columns, dtype));
  auto* sums = sum_row.as<float>();
  auto* products = product_row.as<float>();
  const uint64_t width = size_of(dtype);
  for (int64_t row = 0; row < merge.rows(); ++row) {
    const Range part = intersect({merge.first_column, merge.count}, {row * merge.columns, merge.columns});
    const auto count = static_cast<size_t>(part.count);
    std::byte* out = merge.values + bytes_of(part.first - merge.first_column, dtype);
    std::memcpy(before.data(), out, count * width);
    if (CastTally widening; exact == nullptr) {
      cast(dtype, out, DType::float32, sum_row.data(), count, widening);
    } else {
      std::copy_n(exact + (part.first - merge.first_column), count, sums);
    }
    vector_kernels().row_times_matrix(merge.left + row * merge.rank, static_cast<size_t>(merge.rank),
                                      merge.right + (part.first - row * merge.columns),
                                      static_cast<size_t>(merge.columns), products, count);
    uint64_t overflows = 0;
    for (size_t i = 0; i < count; ++i) sums[i] = add_scaled(sums[i], merge.scale, products[i], overflows);
    tally.cast.overflow += overflows;
    cast(DType::float32, sum_row.data(), dtype, out, count, tally.cast);
    uint64_t erased = 0;
    for (size_t i = 0; i < count; ++i) {
      erased +=
          is_erased(products[i], sums[i], load_element(before.data(), i, width), load_element(out, i, width)) ? 1 : 0;
    }
    tally.erased += erased;
  }
}

}  // namespace pt2kit
