#pragma once

#include "formats/target/target.h"
#include "lib/logical/quantized_weight.h"

namespace pt2kit {

/// Finds the quantized weights of a set. The only values that are read are the few that say where a buffer's tables
/// lie.
QuantizedWeights find_quantized(const TensorSet& set);
/// The `index` of a part counts the model's tensors.
QuantizedWeights find_quantized(const Target& target, size_t model);

/// The weight's name in the set where it was found.
std::string label_in_set(const QuantizedWeight& weight);
/// Why floats are neither read from nor written to a weight of a scheme that we do not know.
std::string unknown_scheme_text(const QuantizedWeight& weight);

/// Returns the set with the parts of each chosen weight replaced by one tensor of float32. Tables go with their buffer.
TensorSet dequantized(TensorSet set, const QuantizedWeights& weights,
                      const std::function<bool(const QuantizedWeight&)>& is_chosen);

}  // namespace pt2kit
