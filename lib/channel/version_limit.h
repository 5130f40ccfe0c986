#pragma once

#include "lib/open/location.h"
#include "lib/plan/plan.h"

namespace pt2kit {

/// Judges each version on the way from entry `present` to `goal` against `limit`. Versions that a revert took back are
/// no part of that way, and a revert counts as no change from the version that it restores. One version is read from
/// the channel into memory. Returns false if the way has just one version, or if its versions were pruned.
bool judge_each_version(Operation& operation, const std::shared_ptr<Channel>& channel, uint64_t present,
                        const LogEntry& goal, double limit);

}  // namespace pt2kit
