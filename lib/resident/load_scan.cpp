#include "lib/resident/load_scan.h"

#include "formats/numeric/cast.h"
#include "lib/checks/value_rules.h"
#include "lib/plan/planned_values.h"

namespace pt2kit {

LoadScan::LoadScan(const Plan& plan, const LiveWeights& live) : live_(live) {
  for (const WeightId id : live.ids) {
    const StorageView& view = plan.result().at(id).views[0];
    Searched& storage = storages_[view.storage];
    if (!is_floating(component_of(view.dtype))) continue;
    // One search cannot read the same bytes as two dtypes.
    if (storage.dtype.value_or(view.dtype) != view.dtype) storage.is_suspect = true;
    storage.dtype = view.dtype;
  }
}

void LoadScan::search(size_t storage, uint64_t offset, ConstByteSpan bytes) {
  Searched& searched = storages_.at(storage);
  if (!searched.dtype) return;
  const uint64_t width = size_of(*searched.dtype);
  const NonFinite found = count_non_finite(*searched.dtype, bytes.data(), bytes.size() / width);
  if (found.nan + found.infinite > 0 || offset % width != 0) searched.is_suspect = true;
}

void LoadScan::judge(Plan& plan, const ValueRules& rules, Job& job) const {
  const Target& target = plan.result();
  std::set<WeightId> edited;
  for (const Change& change : plan.changes) edited.insert(change.id);
  std::optional<PlannedValues> planned;
  std::vector<StoredValues> suspects;
  for (size_t i = 0; i < live_.ids.size(); ++i) {
    const WeightId id = live_.ids[i];
    const StorageView& view = target.at(id).views[0];
    if (!storages_.at(view.storage).is_suspect || !is_floating(component_of(view.dtype)) || edited.contains(id))
      continue;
    const ResidentTensor& tensor = live_.tensors[i];
    const Tensor values = (planned ? *planned : planned.emplace(plan)).of(id);
    suspects.push_back({{.label = tensor.name, .source = {}, .allowed = allowed_infinities(target, id)},
                        tensor.origin.empty() ? values : values.box(tensor.origin, tensor.shape)});
  }
  count_non_finite(suspects, job);
  Faults faults;
  for (const StoredValues& tensor : suspects) judge_values(tensor.met, rules, faults, plan.report);
  faults.refuse_if_any(fmt::format("cannot load {}", target.name));
}

}  // namespace pt2kit
