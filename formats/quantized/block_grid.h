#pragma once

#include <algorithm>
#include "formats/tensor/layout.h"

namespace pt2kit {

/// Says which scale each element of a tensor has, when the tensor is cut into blocks of one shape. Blocks at an edge
/// may be smaller. Scales are numbered in row-major order. A *band* is the blocks that share their first coordinate:
/// its elements follow one another, and so do its scales.
class BlockGrid {
 public:
  /// The tensor must not be empty.
  BlockGrid(const Shape& shape, const Shape& block);

  /// The number of blocks along each dimension.
  static Shape counts_of(const Shape& shape, const Shape& block);

  int64_t band_elements() const { return band_elements_; }
  int64_t band_scales() const { return band_scales_; }
  /// The bands that some elements, or some scales, reach into.
  Range bands_of_elements(Range elements) const;
  Range bands_of_scales(Range scales) const;
  Range elements_of(Range bands) const;
  Range scales_of(Range bands) const { return {bands.first * band_scales_, bands.count * band_scales_}; }

  /// Calls `visit(offset in the range, count, scale)` for each run of neighbours that share a scale.
  template <typename Visit>
  void for_each_run(Range range, const Visit& visit) const {
    const int64_t columns = shape_.back();
    const int64_t width = block_.back();
    for (int64_t at = range.first; at < range.end();) {
      int64_t column = at % columns;
      int64_t scale = first_scale_of_row(at / columns) + column / width;
      for (int64_t left = width - column % width; column < columns && at < range.end(); left = width) {
        const int64_t count = std::min({left, columns - column, range.end() - at});
        visit(at - range.first, static_cast<size_t>(count), scale++);
        column += count;
        at += count;
      }
    }
  }

 private:
  int64_t first_scale_of_row(int64_t row) const;

  // The shapes have as few dimensions as give the same numbering.
  Shape shape_;
  Shape block_;
  Shape counts_;
  int64_t band_elements_;
  int64_t band_scales_;
};

}  // namespace pt2kit
