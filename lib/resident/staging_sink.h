#pragma once

#include "lib/resident/live_weights.h"
#include "lib/resident/staged_delta.h"
#include "lib/sink/sink.h"

namespace pt2kit {

/// Drafts what a plan changes beside the live weights, and plans the commits. It writes no live byte.
class StagingSink final : public Sink {
 public:
  StagingSink(const LiveWeights& live, StagedDelta& staged) : live_(live), staged_(staged) {}

  void run(Operation& operation, Plan& plan) override;
  /// Call once the plan is judged. Gives the staged delta its report.
  void conclude(ChangeReport report);

 private:
  const LiveWeights& live_;
  StagedDelta& staged_;
};

}  // namespace pt2kit
