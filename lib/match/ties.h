#pragma once

#include <map>
#include <memory>
#include <set>
#include "lib/match/name_matcher.h"

namespace pt2kit {

/// Groups of weights that are to be one tensor.
class Ties {
 public:
  /// Begins with those of `--tie`.
  Ties(const NameMatcher& matcher, const NameRules& rules);

  void join(WeightId a, WeightId b);
  bool is_tied(WeightId id) const { return groups_.contains(id); }
  /// The weight and all that a chain of ties reaches from it, in order.
  std::vector<WeightId> group_of(WeightId id) const;
  WeightId first_of(WeightId id) const { return is_tied(id) ? *groups_.at(id)->begin() : id; }

 private:
  using Group = std::shared_ptr<std::set<WeightId>>;

  Group ensure_group(WeightId id);

  std::map<WeightId, Group> groups_;
};

/// For a command that changes no target, and so takes its ties from the files.
void refuse_named_ties(const NameRules& rules);

}  // namespace pt2kit
