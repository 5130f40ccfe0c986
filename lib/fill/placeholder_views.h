#pragma once

#include "lib/plan/plan.h"

namespace pt2kit {

/// Whether a placeholder can take its xl storage over unchanged.
bool can_adopt_view(const Target& target, const Weight& weight);

/// Makes the names of one tensor ordinary weights with views, in the plan's result. Names that get a new view share it.
void give_views(Plan& plan, const std::vector<WeightId>& names);

}  // namespace pt2kit
