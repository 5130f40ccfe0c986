#include "lib/pack/packing.h"

#include <algorithm>

#include "lib/logical/weight_spans.h"
#include "lib/plan/planned_values.h"

namespace pt2kit {

void Packing::add(const std::string& name, Subject subject) {
  if (subject.before.count() > 0) {
    const auto [twin, is_new] =
        by_values.emplace(subject.before.alias_key() + subject.after.alias_key(), tensors.size());
    if (!is_new) return tensors[twin->second].tied.push_back(name);
  }
  weight_bytes += subject.before.byte_count();
  tensors.push_back({name, subject.before.dtype, subject.before.shape});
  subjects.push_back(std::move(subject));
}

Packing packing_of(const Plan& plan, const std::vector<WeightId>& ids,
                   const std::function<std::string(WeightId)>& name_of) {
  const Target& target = plan.source();
  PlannedValues planned(plan, PlannedValues::Tallies::counted);
  Packing packing;
  for (const WeightId id : ids)
    packing.add(name_of(id), {target.values_of(target.at(id).views[0]), planned.of(id), plan.logical().is_cache(id),
                              planned.own_edits(id)});
  return packing;
}

std::vector<WeightId> weights_to_pack(const Plan& plan) {
  const Target& target = plan.source();
  std::set<WeightId> edited;
  for (const Change& change : plan.changes) {
    if (change.elements > 0 || change.form == Form::packed) edited.insert(change.id);
  }
  const WeightSpans spans(target, {edited.begin(), edited.end()});
  std::vector<WeightId> ids = target.tensor_ids(target.select_models({}));
  std::erase_if(ids, [&](WeightId id) {
    return target.at(id).views.empty() || (!edited.contains(id) && !spans.overlapping(id));
  });
  return ids;
}

}  // namespace pt2kit
