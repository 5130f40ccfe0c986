#pragma once

#include "formats/support/fail.h"
#include "lib/logical/logical_weights.h"
#include "lib/match/suggestions.h"
#include "lib/plan/plan.h"

namespace pt2kit {

/// Adds a fault for each placeholder that got no values, and suggests the flags or commands that would fill it. `spare`
/// are source tensors that matched nothing, and `unmatched` the weights that no source named.
void explain_unfilled(const LogicalWeights& logical, const NameMatcher& matcher, const std::vector<WeightId>& unfilled,
                      const SourceNames& source, const std::vector<WeightId>& unmatched, Faults& faults);

}  // namespace pt2kit
