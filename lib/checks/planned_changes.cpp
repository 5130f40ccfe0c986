#include "lib/checks/planned_changes.h"

#include <algorithm>

namespace pt2kit {

PlannedChanges::PlannedChanges(Plan& changed_plan, const Matcher& its_matcher, size_t first_change, size_t first_pass)
    : plan(changed_plan),
      matcher(its_matcher),
      logical(matcher.logical()),
      target(logical.target()),
      first_pass_(first_pass) {
  for (const Change& change : std::span(plan.changes).subspan(first_change)) {
    if (change.elements == 0 || change.is_from_target) continue;
    all_.push_back(&change);
    by_weight_.emplace(change.id, &change);
  }
}

std::vector<WeightId> PlannedChanges::weights() const {
  std::vector<WeightId> ids;
  for (const auto& [id, change] : by_weight_) {
    if (ids.empty() || ids.back() != id) ids.push_back(id);
  }
  return ids;
}

bool PlannedChanges::alters(WeightId id) {
  const auto [known, is_new] = altered_.emplace(id, true);
  if (!is_new) return known->second;
  const auto [first, end] = by_weight_.equal_range(id);
  if (first == end) return known->second = false;
  const bool is_whole = std::all_of(first, end, [](const auto& entry) { return entry.second->form == Form::whole; });
  // Any other form of delta names only what is meant to change.
  if (!is_whole || target.at(id).views.empty() || target.at(id).is_placeholder() || target.is_sliced(id)) return true;
  return known->second = !after().of(id).has_values_of(before().of(id));
}

bool PlannedChanges::replaces_all_parameters() {
  if (!replaces_all_) {
    replaces_all_ = std::ranges::none_of(matcher.left_out(matcher.sources(), Matcher::Given::in_full),
                                         [&](WeightId id) { return logical.is_trained(id); });
  }
  return *replaces_all_;
}

PlannedValues& PlannedChanges::before() {
  return before_ ? *before_ : before_.emplace(plan, PlannedValues::Tallies::ignored, first_pass_);
}

PlannedValues& PlannedChanges::after() { return after_ ? *after_ : after_.emplace(plan); }

}  // namespace pt2kit
