#pragma once

#include "lib/plan/plan.h"

namespace pt2kit {

/// Whether a placeholder's xl storage can become its own as it is.
bool can_adopt_home(const Target& target, const Weight& weight);

/// Makes the names of one tensor ordinary weights with homes, in the plan's result. Names that get a new home share it.
void give_homes(Plan& plan, const std::vector<WeightId>& names);

}  // namespace pt2kit
