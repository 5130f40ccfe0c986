#pragma once

#include "lib/open/open_target.h"
#include "lib/plan/plan.h"

namespace pt2kit {

/// A folder often holds its weights in several formats, and a patch reaches only one. A new folder leaves the other
/// copies out. An update in place is refused, since a loader could go on taking the old weights. Call it once the
/// plan has its changes.
void plan_other_copies(Operation& operation, const Checkpoint& checkpoint, const Destination& destination, Plan& plan);

}  // namespace pt2kit
