#pragma once

#include "lib/open/location.h"
#include "lib/plan/plan.h"
#include "pt2kit/apply_delta.h"

namespace pt2kit {

// Each makes a plan for live weights lead to a version of a channel.

/// By the deltas from the version that they are. False, with nothing planned, if there is no such way.
bool plan_pull_by_deltas(Operation& operation, Channel& channel, const LogEntry& goal, const std::string& mark,
                         Plan& plan, const DeltaOptions& options);
/// By all of its weights, whatever they are now.
void plan_pull_whole(Operation& operation, const std::shared_ptr<Channel>& channel, const LogEntry& goal, Plan& plan,
                     const DeltaOptions& options);

}  // namespace pt2kit
