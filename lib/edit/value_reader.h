#pragma once

#include "formats/tensor/tensor.h"
#include "lib/edit/edit.h"

namespace pt2kit {

/// A source tensor's values as a target needs them: cast to its dtype, or quantized row by row.
struct ValueReader {
  Tensor source;
  DType dtype = DType::uint8;
  int quantized_bits = 0;  // 8 or 4 for a row-wise quantized table, whose elements are bytes.

  /// The shape of the values in the target's terms.
  Shape shape() const;
  void read(Range range, std::byte* out, EditTally& tally) const;
};

}  // namespace pt2kit
