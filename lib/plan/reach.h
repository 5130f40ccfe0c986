#pragma once

#include <vector>
#include "formats/support/fail.h"
#include "lib/logical/logical_weights.h"
#include "lib/plan/plan.h"

namespace pt2kit {

inline constexpr const char* kUntieAdvice =
    "Merge the adapter into a model whose weights are not tied, and save or export that.";

/// Checks that new values for weights that had others reach the model's outputs, and no other model's. `logical`
/// describes the present values, of which a few may be read.
void check_reach(Plan& plan, const LogicalWeights& logical, const std::vector<WeightId>& replaced, Faults& faults);

}  // namespace pt2kit
