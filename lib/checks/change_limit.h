#pragma once

#include "formats/support/job.h"
#include "lib/edit/change_meter.h"
#include "lib/plan/plan.h"

namespace pt2kit {

/// Holds a plan to its `max_change`, if it has one. Plain tensors are measured as the sink makes them.
class ChangeLimit {
 public:
  /// Construct this once the plan is complete, and before a sink runs the plan.
  explicit ChangeLimit(Plan& plan);

  /// Refuses a change that exceeds the limit. Call it once the sink has run, while the old values can still be read.
  void judge(const Job& job) const;

 private:
  Plan& plan_;
  std::map<WeightId, std::shared_ptr<ChangeMeter>> meters_;
};

}  // namespace pt2kit
