#pragma once

#include <vector>
#include "formats/packed/chunk_codec.h"
#include "formats/tensor/dtype.h"

namespace pt2kit {

/// Adds up the steps that several deltas take in one chunk. A step is a distance, so their order does not matter.
class StepSum {
 public:
  /// Begins a sum for a chunk of `count` elements.
  StepSum(DType dtype, int64_t count)
      : width_(size_of(component_of(dtype))), words_(static_cast<size_t>(count * components_in(dtype))) {}

  void add(const DecodedChunk& chunk);
  DecodedChunk total();

 private:
  size_t width_;
  size_t words_;
  /// The positions and distances in order. They are listed only while they are few.
  std::vector<std::pair<uint32_t, uint64_t>> listed_;
  std::vector<uint64_t> all_;  // And after that, a distance for each word.
};

}  // namespace pt2kit
