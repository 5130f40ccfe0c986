#pragma once

#include "lib/delta/delta_plan.h"
#include "lib/open/location.h"

namespace pt2kit {

/// Plans the way of a replica, or of live weights, to a version of a channel.
class Follower {
 public:
  /// `entry_id` says which entry the weights hold now, if they hold one. All arguments must outlive the follower and
  /// its plans.
  Follower(Operation& operation, const std::shared_ptr<Channel>& channel, const LogEntry& goal,
           const std::string& entry_id, const DeltaOptions& options);

  /// Refuses a goal whose config or graph makes it another model, for weights that cannot take a new one.
  void check_is_same_model(Plan& plan);
  /// Returns false if no deltas lead to the goal, or if a snapshot is cheaper. The plan must then be dropped.
  bool plan_by_deltas(Plan& plan);
  /// Replaces the weights whole, by name.
  void plan_whole(Plan& plan);
  /// The size of the objects that the last plan reads.
  uint64_t bytes_to_read() const { return bytes_to_read_; }

 private:
  /// `add` gives the version to a planner, and returns whether the weights then hold all of it and nothing else.
  void plan_version(Plan& plan, const std::function<bool(DeltaPlanner&)>& add) const;

  Operation& operation_;
  const std::shared_ptr<Channel>& channel_;
  const LogEntry& goal_;
  const std::string& entry_id_;
  const DeltaOptions& options_;
  uint64_t bytes_to_read_ = 0;
};

}  // namespace pt2kit
