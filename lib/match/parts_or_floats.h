#pragma once

#include "formats/io/input_files.h"
#include "formats/target/target.h"
#include "lib/logical/quantized_index.h"
#include "lib/logical/quantized_weight.h"
#include "pt2kit/changes.h"

namespace pt2kit {

// A source offers each of its quantized weights in one of two ways: as the stored parts (codes, scales and zero
// points), or dequantized, as one float tensor under the weight's own name.

/// Applies `--map` to a source that is meant for some models of a target. A quantized weight whose parts the target
/// cannot take unchanged is dequantized first.
TensorSet mapped_for(const QuantizedIndex& index, const std::vector<size_t>& models, TensorSet set,
                     const NameRules& rules, InputFiles& files);

/// Dequantizes the two sides of a comparison, before any map. A weight stays in parts if the other side has the same
/// parts and does not recognize them as a quantized weight.
void dequantize_sides(TensorSet& old_set, TensorSet& new_set, const NameRules& rules, InputFiles& files);

}  // namespace pt2kit
