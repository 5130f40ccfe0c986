#include "formats/numeric/low_rank.h"

#include <algorithm>

#include "formats/io/buffer.h"
#include "formats/numeric/cast.h"
#include "formats/numeric/vector_kernels.h"

namespace pt2kit {
namespace {

constexpr int64_t kRunElements = 2048;

void add_run(DType dtype, float scale, std::span<const float> products, const float* exact, std::byte* values,
             MergeTally& tally) {
  const size_t count = products.size();
  const Buffer before(count * size_of(dtype));
  const Buffer sums(products.size_bytes());
  std::memcpy(before.data(), values, before.size());
  if (CastTally widening; exact == nullptr) {
    cast(dtype, values, DType::float32, sums.data(), count, widening);
  } else {
    std::copy_n(exact, count, sums.as<float>());
  }
  tally.cast.overflow += vector_kernels().add_products(sums.as<float>(), scale, products.data(), count);
  cast(DType::float32, sums.data(), dtype, values, count, tally.cast);
  tally.erased +=
      vector_kernels().count_erased(products.data(), sums.as<float>(), size_of(dtype), before.data(), values, count);
}

}  // namespace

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
  constexpr int64_t kBlockElements = 1 << 17;  // A block of the product of this size stays in the L2 cache.
  const int64_t block_rows = std::min(std::max<int64_t>(kBlockElements / merge.columns, 16), merge.rows());
  const Buffer products(bytes_of(block_rows * merge.columns, DType::float32));
  for (const Range rows : cut({0, merge.rows()}, block_rows)) {
    vector_kernels().multiply(merge.left + rows.first * merge.rank, merge.right, products.as<float>(),
                              {.rows = static_cast<size_t>(rows.count),
                               .rank = static_cast<size_t>(merge.rank),
                               .columns = static_cast<size_t>(merge.columns)});
    const int64_t start = rows.first * merge.columns;
    for (const Range part :
         cut(intersect({merge.first_column, merge.count}, {start, rows.count * merge.columns}), kRunElements)) {
      const int64_t done = part.first - merge.first_column;
      add_run(dtype, merge.scale, {products.as<float>() + (part.first - start), static_cast<size_t>(part.count)},
              exact == nullptr ? nullptr : exact + done, merge.values + bytes_of(done, dtype), tally);
    }
  }
}

}  // namespace pt2kit
