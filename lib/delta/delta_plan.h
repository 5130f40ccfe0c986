#pragma once

#include "lib/delta/change_planner.h"
#include "lib/match/unused.h"
#include "pt2kit/apply_delta.h"

namespace pt2kit {

/// Adds deltas to a plan, after whatever it changes already. The rules for values are the operation's.
class DeltaPlanner {
 public:
  using Purpose = ChangePlanner::Purpose;

  /// All arguments must outlive the planner.
  DeltaPlanner(Operation& operation, Plan& plan, const DeltaOptions& options, Purpose purpose = Purpose::serve);

  /// Adds a delta of any form. `is_last` says that the options' version names its result.
  void add(DeltaFile delta, bool is_last = true);
  /// Adds a source that is meant to be the whole model. Returns the selected weights that it lacks.
  std::vector<WeightId> add_whole(TensorSet set, bool is_from_channel = false);
  /// Fails with the headline if the deltas or the caller found any fault.
  void finish(const std::string& headline);

  Faults& faults() { return planner_.faults(); }
  Quantizer& quantizer() { return planner_.quantizer(); }
  const Matcher& matcher() const { return matcher_; }
  const Target& target() const { return target_; }

  OnUnused on_unused;

 private:
  void add_changes(const MatchedSource& source);
  bool has_values(WeightId id, const MatchedSource& source);
  void report_unused(const MatchedSource& source);
  void suggest_flags(const MatchedSource& source);

  Operation& operation_;
  Plan& plan_;
  const DeltaOptions& options_;
  ChangePlanner planner_;
  Matcher& matcher_;
  const Target& target_;
  size_t pass_;
};

/// Opens a chain of deltas, and adds them to a plan.
void plan_deltas(Operation& operation, Plan& plan, const DeltaPaths& deltas, const DeltaOptions& options,
                 DeltaPlanner::Purpose purpose = DeltaPlanner::Purpose::serve);

}  // namespace pt2kit
