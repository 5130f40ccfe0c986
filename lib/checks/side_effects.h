#pragma once

#include "lib/plan/plan.h"

namespace pt2kit {

/// Sorts the weights that no change names into two lists: weights that stay as they were, and weights that share bytes
/// with a changed weight.
void report_side_effects(Plan& plan, const std::set<WeightId>& changed);

}  // namespace pt2kit
