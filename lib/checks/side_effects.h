#pragma once

#include "lib/plan/plan.h"

namespace pt2kit {

/// Sorts the weights that no change names into those left as they were, and those that share bytes with a changed one.
void note_side_effects(Plan& plan, const std::set<WeightId>& changed);

}  // namespace pt2kit
