#pragma once

#include "formats/numeric/cast.h"
#include "lib/edit/edit.h"

namespace pt2kit {

/// A source tensor's values as a target needs them: cast to its dtype.
struct ValueReader {
  Tensor source;
  DType dtype = DType::uint8;

  void read(Range range, std::byte* out, EditTally& tally) const { read_as(source, range, dtype, out, tally.cast); }
};

}  // namespace pt2kit
