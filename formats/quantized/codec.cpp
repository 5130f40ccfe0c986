#include "formats/quantized/codec.h"

#include "formats/support/fail.h"

namespace pt2kit {

Shape along_rows(const Shape& shape, int64_t length) {
  Shape box(shape.size(), 1);
  box.back() = length;
  return box;
}

Range Codec::elements_of(Part part, const Shape& shape, Range bands) const {
  const Shape values = values_per_element(part, shape);
  const BlockGrid blocks = grid(shape);
  if (values == block(shape)) return blocks.scales_of(bands);
  // Any other box is a piece of a row, of which a band has a whole number.
  const Range all = blocks.elements_of(bands);
  return {all.first / element_count(values), all.count / element_count(values)};
}

}  // namespace pt2kit
