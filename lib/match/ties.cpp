#include "lib/match/ties.h"

namespace pt2kit {

Ties::Ties(const NameMatcher& matcher, const NameRules& rules) {
  for (const auto& [name, other] : rules.ties) {
    const WeightId first = matcher.require(name);
    join(first, matcher.require(other));
  }
}

Ties::Group Ties::ensure_group(WeightId id) {
  Group& group = groups_[id];
  if (!group) group = std::make_shared<std::set<WeightId>>(std::set{id});
  return group;
}

void Ties::join(WeightId a, WeightId b) {
  if (a == b) return;
  Group larger = ensure_group(a);
  Group smaller = ensure_group(b);
  if (larger == smaller) return;
  if (larger->size() < smaller->size()) std::swap(larger, smaller);
  for (const WeightId id : *smaller) groups_[id] = larger;
  larger->merge(*smaller);
}

std::vector<WeightId> Ties::group_of(WeightId id) const {
  if (!is_tied(id)) return {id};
  return {groups_.at(id)->begin(), groups_.at(id)->end()};
}

void refuse_named_ties(const NameRules& rules) {
  if (!rules.ties.empty()) fail_usage("a tie is known from the files here, and cannot be given");
}

}  // namespace pt2kit
