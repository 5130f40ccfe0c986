#pragma once

#include "lib/match/name_matcher.h"
#include "lib/open/checkpoint_target.h"
#include "lib/plan/plan.h"

namespace pt2kit {

/// A local or remote folder, whose files a plan may change.
TargetFolder target_folder_at(Operation& operation, const Checkpoint& checkpoint);

/// Plans the change to the files of the target's folder, for a delta that is a folder or carries files. A component
/// that the target has no model for is taken as files, and leaves the delta's tensors. Where the files must stay as
/// they are, this adds a fault for a change of the model, and a warning for any other change.
void plan_files(Operation& operation, DeltaFile& delta, const NameMatcher& names, Plan& plan, Faults& faults);

}  // namespace pt2kit
