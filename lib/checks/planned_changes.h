#pragma once

#include "lib/match/matcher.h"
#include "lib/plan/planned_values.h"

namespace pt2kit {

/// The changes that one planner has added, for the checks that look at them together. Few checks read any values.
class PlannedChanges {
 public:
  PlannedChanges(Plan& changed_plan, const Matcher& its_matcher, size_t first_change, size_t first_pass);

  /// The changes that give values from a source. Moving the target's own values about is not among them.
  const std::vector<const Change*>& all() const { return all_; }
  /// The weights that `all` changes.
  std::vector<WeightId> weights() const;
  bool is_given(WeightId id) const { return by_weight_.contains(id); }

  /// Whether a weight gets other values than it has. A whole checkpoint gives many weights the values that they have.
  /// It reads as far as the first difference.
  bool alters(WeightId id);
  /// Whether the sources give every parameter in full.
  bool replaces_all_parameters();

  /// The values of the weights before these changes, and after them.
  PlannedValues& before();
  PlannedValues& after();

  Plan& plan;
  const Matcher& matcher;
  const LogicalWeights& logical;
  const Target& target;

 private:
  size_t first_pass_;
  std::vector<const Change*> all_;
  std::multimap<WeightId, const Change*> by_weight_;
  std::map<WeightId, bool> altered_;
  std::optional<bool> replaces_all_;
  std::optional<PlannedValues> before_;
  std::optional<PlannedValues> after_;
};

/// Checks that new values reach the model's outputs, and no other model's.
void check_staleness(PlannedChanges& changes, Faults& faults);

/// Checks that a quantized model still means what its new values mean.
void check_quantized_changes(PlannedChanges& changes, Faults& faults);

}  // namespace pt2kit
