#pragma once

#include "formats/quantized/encoding.h"
#include "formats/quantized/recipe.h"

namespace pt2kit {

/// Scales and zero points may have any shape with one element for each block.
struct BlockParts {
  Tensor codes;
  Tensor scales;
  std::optional<Tensor> zero_points = {};
};

// Neither reads anything until its result is read, or holds more than a few numbers for each 32,768 values.

/// Its scales and zero points are float32.
BlockParts encode_blocks(const BlockScheme& scheme, const Unquantized& floats);
/// In float32, rounded once.
Tensor decode_blocks(const BlockScheme& scheme, const BlockParts& parts);

}  // namespace pt2kit
