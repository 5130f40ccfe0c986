#pragma once

#include "lib/open/checkpoint_target.h"
#include "lib/plan/plan.h"

namespace pt2kit {

TargetFolder target_folder_at(Operation& operation, const Path& top);

/// Only the model's own weights move, so the other files of the plan's target stay as they are. This adds a fault if
/// the folder of a source has other weights in one of those files, and a warning if any other file that a loader reads
/// differs.
void check_other_files(Operation& operation, const TensorSet& source, Plan& plan, Faults& faults);

}  // namespace pt2kit
