#pragma once

#include "lib/plan/plan.h"

namespace pt2kit {

/// Refuses the values that the edits met and the rules forbid, and lists the changes in the report. Call it once a sink
/// has run the edits, while the old values can still be read.
void judge(Plan& plan, const ValueRules& rules);

/// Returns `change` with the figures of its tally.
TensorChange with_tally(TensorChange change, const EditTally& tally);

}  // namespace pt2kit
