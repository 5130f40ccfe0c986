#pragma once

#include "lib/plan/plan.h"

namespace pt2kit {

/// Call it once a sink has run the edits, while the old values can still be read. It refuses what the edits met and
/// the rules forbid, and lists the changes in the report.
void judge(Plan& plan, const ValueRules& rules);

/// The same change, with the figures of its tally.
TensorChange with_tally(TensorChange change, const EditTally& tally);

}  // namespace pt2kit
