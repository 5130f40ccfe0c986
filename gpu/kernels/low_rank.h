#pragma once

#include "formats/numeric/low_rank.h"
#include "gpu/kernels/block.h"

// NOLINTBEGIN(modernize-avoid-c-arrays): std::array is not usable in device code.
namespace pt2kit {

PT2KIT_HOST_DEVICE void atomic_merge(MergeTally* total, const MergeTally& part) {
  atomic_merge(&total->cast, part.cast);
  atomic_count(&total->erased, part.erased);
}

/// Does what `merge_low_rank` does, with the same order of summation and so the same bits.
struct LowRankKernel {
  using Shared = MergeTally;
  /// A thread takes one column of this many rows, which share each load from `right`.
  static constexpr int64_t kRows = 4;

  LowRankMerge merge;
  NumberFormat format;
  MergeTally* tally;

  PT2KIT_HOST_DEVICE int64_t work() const { return (merge.rows() + kRows - 1) / kRows * merge.columns; }

  template <typename Block>
  PT2KIT_HOST_DEVICE void run(const Block& block, Shared& shared) const {
    const int64_t items = work();
    const int64_t last_row = merge.rows() - 1;
    run_with_tally(block, shared, tally, [&](ThreadPosition thread, MergeTally& own) {
      for (int64_t item = thread.index; item < items; item += thread.count)
        merge_column(item / merge.columns * kRows, last_row, item % merge.columns, own);
    });
  }

  PT2KIT_HOST_DEVICE void merge_column(int64_t first_row, int64_t last_row, int64_t column, MergeTally& own) const {
    float products[kRows] = {};
    for (int64_t k = 0; k < merge.rank; ++k) {
      const float right = merge.right[k * merge.columns + column];
      PT2KIT_UNROLL
      for (int64_t i = 0; i < kRows; ++i)
        products[i] += merge.left[(first_row + i < last_row ? first_row + i : last_row) * merge.rank + k] * right;
    }
    PT2KIT_UNROLL
    for (int64_t i = 0; i < kRows; ++i) {
      const int64_t index = (first_row + i) * merge.columns + column - merge.first_column;
      if (index >= 0 && index < merge.count) add_product(index, products[i], own);
    }
  }

  PT2KIT_HOST_DEVICE void add_product(int64_t index, float product, MergeTally& own) const {
    const uint32_t before = with_word(format.bytes, [&](auto word) {
      return static_cast<uint32_t>(reinterpret_cast<const decltype(word)*>(merge.values)[index]);
    });
    const float sum =
        add_scaled(reinterpret_bits<float>(widen_to_float(before, format)), merge.scale, product, own.cast.overflow);
    const uint64_t after = round_to_format(float_to_double(reinterpret_bits<uint32_t>(sum)), format, own.cast);
    own.erased += is_erased(product, sum, before, after) ? 1 : 0;
    with_word(format.bytes, [&](auto word) {
      reinterpret_cast<decltype(word)*>(merge.values)[index] = static_cast<decltype(word)>(after);
    });
  }
};

}  // namespace pt2kit
// NOLINTEND(modernize-avoid-c-arrays)
