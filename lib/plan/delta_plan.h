#pragma once

#include "lib/plan/plan.h"
#include "pt2kit/apply_delta.h"

namespace pt2kit {

/// Adds a chain of deltas to a plan, after whatever it changes already.
void plan_deltas(Operation& operation, Plan& plan, const DeltaPaths& deltas, const DeltaOptions& options);

/// The same for one that is open.
void plan_delta(Operation& operation, Plan& plan, DeltaFile delta, const DeltaOptions& options);

}  // namespace pt2kit
