#pragma once

#include "formats/io/input_files.h"
#include "formats/target/target.h"
#include "lib/logical/quantized_index.h"
#include "lib/logical/quantized_weight.h"
#include "pt2kit/changes.h"

namespace pt2kit {

// A quantized weight of a source is taken either as its stored parts, or *folded*: as one tensor under its float name.

/// Applies `--map` to a source for some models of a target. It first folds the weights whose parts the target would not
/// take as they are.
TensorSet mapped_for(const QuantizedIndex& index, const std::vector<size_t>& models, TensorSet set,
                     const NameRules& rules, InputFiles& files);

/// Folds the two sides of a comparison, before any map. Parts that the other side has too stay as they are if it does
/// not know them for a quantized weight.
void fold_sides(TensorSet& old_set, TensorSet& new_set, const NameRules& rules, InputFiles& files);

}  // namespace pt2kit
