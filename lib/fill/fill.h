#pragma once

#include "lib/open/operation.h"
#include "lib/plan/plan.h"
#include "pt2kit/materialize.h"

namespace pt2kit {

/// Plans values for every placeholder, and for every other weight that a source matches. In the result each former
/// placeholder has a first view of its declared layout, and tied placeholders share that view.
void plan_fill(Operation& operation, Plan& plan, const MaterializeOptions& options);

/// The weights that a source gave to a target.
struct GivenWeights {
  std::vector<WeightId> left_out;
  /// The floats that quantized weights were encoded from, by the ids of their floats.
  std::map<WeightId, Tensor> floats;
};

/// Plans the weights that a delta starts from: the target, with the values of `source` wherever it has them. Other
/// placeholders stay as they are.
GivenWeights plan_base(Operation& operation, Plan& plan, TensorSet source, const NameRules& rules);

}  // namespace pt2kit
