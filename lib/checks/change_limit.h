#pragma once

#include "formats/support/job.h"
#include "lib/edit/change_meter.h"
#include "lib/plan/plan.h"

namespace pt2kit {

/// The least that the squares of `count` old values of a tensor count for, so that a bias or a LoRA's factor can grow
/// from zero.
double least_squares_of(const Shape& shape, int64_t count);
/// The norm of a change over the norm of the old values.
double relative_change(const Distance& distance, double least_squares);
/// Measures a tensor that no sink makes by itself, by reading both sides.
ChangeMeter::Reading measure_change(const Tensor& before, const Tensor& after, const std::vector<Range>& ranges,
                                    const Job& job);
/// Whether the limit applies to a weight's stored values. For a quantized weight it applies to the decoded ones.
bool is_measured_as_stored(const Plan& plan, WeightId id);

struct RelativeChange {
  std::string name;
  double ratio = 0;
  bool is_exact = true;  // If this is false, the true change is at most the ratio.
};

/// Refuses the changes that exceed a limit, with any other `faults`. If there are none, it notes the largest change.
void refuse_excess(const Target& target, std::vector<RelativeChange> changes, double limit, Faults& faults,
                   std::vector<std::string>& notes);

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
