#pragma once

#include "formats/support/fail.h"
#include "lib/plan/plan.h"

namespace pt2kit {

/// Adds a fault if rounding to the target's dtype or codes erases most of an adapter. Call it once a sink has run.
void judge_adapter_rounding(const Plan& plan, Faults& faults);

}  // namespace pt2kit
