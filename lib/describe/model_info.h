#pragma once

#include "formats/pt2/archive.h"
#include "lib/logical/logical_weights.h"
#include "pt2kit/inspect.h"

namespace pt2kit {

/// Describes a model apart from its weights.
ModelInfo describe_model(const Archive& archive, const Model& model, bool with_graph,
                         std::vector<std::string>& warnings);
/// Adds the weights of the model at `index`, in their order, without reading any.
void describe_weights(const Archive& archive, const LogicalWeights& logical, size_t index, ModelInfo& info);

}  // namespace pt2kit
