#pragma once

#include "formats/pt2/archive.h"
#include "pt2kit/inspect.h"

namespace pt2kit {

/// Describes a model and all of its weights, in their order, without reading any.
ModelInfo describe_model(const Archive& archive, const Model& model, bool with_graph,
                         std::vector<std::string>& warnings);

}  // namespace pt2kit
