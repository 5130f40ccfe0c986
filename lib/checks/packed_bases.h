#pragma once

#include "formats/support/fail.h"
#include "lib/plan/plan.h"

namespace pt2kit {

/// Adds a fault wherever the weights were not the base of a packed delta. A delta that finds its own result everywhere
/// was applied before, and only gets a note. Call it once the plan's edits have run.
void judge_packed_bases(Plan& plan, Faults& faults);

}  // namespace pt2kit
