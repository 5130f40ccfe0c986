#pragma once

#include "lib/edit/storage_plan.h"
#include "lib/resident/live_weights.h"
#include "lib/resident/staged_delta.h"
#include "lib/sink/sink.h"

namespace pt2kit {

/// Stages what a plan changes beside the live weights, and plans the commits. This sink writes no live byte.
class StagingSink final : public Sink {
 public:
  StagingSink(const LiveWeights& live, const Expectations& expected, StagedDelta& staged)
      : live_(live), expected_(expected), staged_(staged) {}

  void run(Operation& operation, Plan& plan) override;
  /// Gives the staged delta its report. Call it once the plan is judged.
  void conclude(ChangeReport report);

 private:
  struct Task;

  std::vector<ViewEdit> with_chunk_hashes(size_t storage, std::vector<ViewEdit> edits);
  void add_tasks(size_t storage, const StoragePlan& content, std::vector<Task>& tasks);
  void plan_commits();

  const LiveWeights& live_;
  const Expectations& expected_;
  StagedDelta& staged_;
};

}  // namespace pt2kit
