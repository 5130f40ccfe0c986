#pragma once

#include "lib/open/location.h"
#include "lib/plan/delta_plan.h"

namespace pt2kit {

/// Plans the way of live weights to a version of a channel.
class PullPlanner {
 public:
  /// `mark` says which entry the weights are now, if they are one. All arguments must outlive the planner and its
  /// plans.
  PullPlanner(Operation& operation, const std::shared_ptr<Channel>& channel, const LogEntry& goal,
              const std::string& mark, const DeltaOptions& options);

  /// Returns false, and plans nothing, if no deltas lead to the goal or a snapshot is cheaper.
  bool plan_by_deltas(Plan& plan) const;
  /// Replaces the weights whole, by name.
  void plan_whole(Plan& plan) const;

 private:
  /// `add` gives the version to a planner, and returns whether the weights then hold all of it and nothing else.
  void plan_version(Plan& plan, const std::function<bool(DeltaPlanner&)>& add) const;

  Operation& operation_;
  const std::shared_ptr<Channel>& channel_;
  const LogEntry& goal_;
  const std::string& mark_;
  const DeltaOptions& options_;
};

}  // namespace pt2kit
