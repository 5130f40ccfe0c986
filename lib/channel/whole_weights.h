#pragma once

#include "lib/open/delta_file.h"
#include "lib/plan/plan.h"

namespace pt2kit {

/// Gives every weight the values that it has in `version`, a target of the same channel as the plan's.
void plan_replacement(Plan& plan, const Target& version);
/// Adds the deltas of a channel to a plan for one of its versions.
void plan_channel_delta(Plan& plan, const std::shared_ptr<const PackedDelta>& delta);

}  // namespace pt2kit
