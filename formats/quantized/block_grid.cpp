#include "formats/quantized/block_grid.h"

#include "formats/support/fail.h"

namespace pt2kit {
namespace {

Range covering(Range range, int64_t unit) {
  return {range.first / unit, divide_up(range.end(), unit) - range.first / unit};
}

}  // namespace

Shape BlockGrid::counts_of(const Shape& shape, const Shape& block) {
  Shape counts;
  for (size_t axis = 0; axis < shape.size(); ++axis) counts.push_back(divide_up(shape[axis], block[axis]));
  return counts;
}

BlockGrid::BlockGrid(const Shape& shape, const Shape& block) : shape_{1}, block_{1} {
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    const int64_t size = std::min(block[axis], shape[axis]);
    if (size == shape[axis] || (block_.back() == 1 && (shape[axis] % size == 0 || shape_.back() == 1))) {
      shape_.back() *= shape[axis];
      block_.back() *= size;
    } else {
      shape_.push_back(shape[axis]);
      block_.push_back(size);
    }
  }
  counts_ = counts_of(shape_, block_);
  band_elements_ = element_count(shape_) / shape_[0] * block_[0];
  band_scales_ = element_count(counts_) / counts_[0];
}

Range BlockGrid::bands_of_elements(Range elements) const { return covering(elements, band_elements_); }
Range BlockGrid::bands_of_scales(Range scales) const { return covering(scales, band_scales_); }
Range BlockGrid::elements_of(Range bands) const {
  return intersect({bands.first * band_elements_, bands.count * band_elements_}, {0, element_count(shape_)});
}

int64_t BlockGrid::first_scale_of_row(int64_t row) const {
  int64_t scale = 0;
  int64_t stride = counts_.back();
  for (size_t axis = shape_.size() - 1; axis-- > 0; row /= shape_[axis]) {
    scale += row % shape_[axis] / block_[axis] * stride;
    stride *= counts_[axis];
  }
  return scale;
}

}  // namespace pt2kit
