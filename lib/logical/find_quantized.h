#pragma once

#include "formats/target/target.h"
#include "lib/logical/quantized_weight.h"

namespace pt2kit {

/// Reads no values, but for the few that say where a buffer's tables lie.
QuantizedWeights find_quantized(const TensorSet& set);
/// The `index` of a part counts the model's tensors.
QuantizedWeights find_quantized(const Target& target, size_t model);

/// Its name in the set where it was found.
std::string label_in_set(const QuantizedWeight& weight);
/// Why floats are neither read from nor written to a weight of a scheme that we do not know.
std::string unknown_scheme_text(const QuantizedWeight& weight);

/// The set with each chosen weight as one tensor of float32, in the place of its parts. Tables go with their buffer.
TensorSet folded(TensorSet set, const QuantizedWeights& weights,
                 const std::function<bool(const QuantizedWeight&)>& is_chosen);

}  // namespace pt2kit
