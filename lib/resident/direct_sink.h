#pragma once

#include "lib/resident/live_weights.h"
#include "lib/resident/staged_delta.h"
#include "lib/sink/sink.h"
#include "pt2kit/apply_delta.h"

namespace pt2kit {

/// Runs a plan's edits only to judge them, and leaves a commit that runs them again straight into the weights. That
/// needs no staging, and makes the pause as long as the casts.
class DirectSink final : public Sink {
 public:
  DirectSink(const LiveWeights& live, StagedDelta& staged) : live_(live), staged_(staged) {}

  /// Whether a second run can neither fail nor see the first run's writes. All tensors must lie in host memory, apart
  /// from the weights.
  static bool is_possible(Operation& operation, const LiveWeights& live, const DeltaPaths& deltas);
  void run(Operation& operation, Plan& plan) override;

 private:
  const LiveWeights& live_;
  StagedDelta& staged_;
};

}  // namespace pt2kit
