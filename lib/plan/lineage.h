#pragma once

#include "lib/plan/plan.h"

namespace pt2kit {

/// Refuses a delta that is for another version than the plan has reached, and moves the plan on to the delta's own.
void follow_lineage(const DeltaFile& delta, Plan& plan);

}  // namespace pt2kit
