#pragma once

#include "formats/support/fail.h"
#include "lib/match/suggestions.h"
#include "lib/plan/change_set.h"

namespace pt2kit {

/// Adds a fault for each placeholder that got no values, and the flags or steps that would give it some.
/// `spare` are source tensors that matched nothing, and `unmatched` the weights that no source named.
void explain_unfilled(const Archive& archive, const std::vector<Target>& unfilled,
                      const std::vector<NameAndShape>& spare, const std::vector<Target>& unmatched, Faults& faults);

}  // namespace pt2kit
