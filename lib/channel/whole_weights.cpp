#include "lib/channel/whole_weights.h"

#include <utility>
#include "lib/edit/packed_edit.h"
#include "lib/edit/replace_edit.h"
#include "lib/open/patched_storage.h"

namespace pt2kit {

void plan_replacement(Plan& plan, const Target& version) {
  const Target& target = plan.source();
  const std::vector<WeightId> ids = target.tensor_ids(plan.models);
  const auto describe = [](const Target& whose, WeightId id) {
    const Weight& weight = whose.at(id);
    return std::tuple(whose.label_of(id), weight.homes.size(),
                      weight.homes.empty() ? DType::uint8 : weight.homes[0].dtype, weight.meta.layout.shape);
  };
  if (ids != version.tensor_ids(version.select_models({})) ||
      std::ranges::any_of(ids, [&](WeightId id) { return describe(target, id) != describe(version, id); }))
    fail_wrong_base("{} does not hold the same tensors as {}", target.name, version.name);
  for (const WeightId id : ids) {
    if (version.at(id).homes.empty()) continue;
    const Tensor values = version.values_of(version.at(id).homes[0]);
    plan.changes.push_back({.id = id,
                            .edit = std::make_shared<ReplaceEdit>(ValueReader{values, values.dtype}),
                            .source = version.name,
                            .source_name = version.at(id).name,
                            .from = values.dtype,
                            .elements = static_cast<uint64_t>(values.count())});
  }
}

void plan_channel_delta(Plan& plan, const std::shared_ptr<const PackedDelta>& delta) {
  for (const auto& [id, tensor] : weights_named_by(*delta, plan.source())) {
    uint64_t changed = 0;
    for (const PackedChunk& chunk : tensor->chunks) changed += chunk.changed;
    plan.changes.push_back({.id = id,
                            .edit = std::make_shared<PackedEdit>(delta, *tensor),
                            .form = Form::packed,
                            .source = delta->payloads->name(),
                            .source_name = tensor->name,
                            .from = tensor->dtype,
                            .elements = changed});
  }
}

}  // namespace pt2kit
