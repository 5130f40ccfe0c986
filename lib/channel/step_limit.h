#pragma once

#include "lib/open/location.h"
#include "lib/plan/plan.h"

namespace pt2kit {

/// Runs a plan without writing, and holds it to its `max_change`.
void judge_change(Plan& plan, Job& job);

/// Holds each step on the way from entry `present` to `goal` to `limit`. Steps that a revert took back are no part of
/// that way, and a revert itself changes nothing from the version that it restores. It reads one version from the
/// channel into memory. Returns false if the way is just one step, or if its versions were pruned.
bool judge_each_step(Operation& operation, const std::shared_ptr<Channel>& channel, uint64_t present,
                     const LogEntry& goal, double limit);

}  // namespace pt2kit
