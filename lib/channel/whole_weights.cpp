#include "lib/channel/whole_weights.h"

#include <utility>
#include "lib/edit/packed_edit.h"
#include "lib/edit/replace_edit.h"
#include "lib/edit/target_rules.h"
#include "lib/logical/weight_spans.h"
#include "lib/match/name_matcher.h"
#include "lib/open/patched_storage.h"

namespace pt2kit {
namespace {

bool is_changeable(const TargetRules& rules, WeightId id) {
  try {
    rules.check_changeable(id);
    return true;
  } catch (const Error&) {
    return false;
  }
}

}  // namespace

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

DeltaFile delta_of_whole(TensorSet set, const Plan& plan, const NameRules& rules, bool is_published,
                         std::vector<WeightId>& settled) {
  const Target& target = plan.source();
  std::vector<std::string> names;
  for (const NamedTensor& item : set.tensors) names.push_back(item.name);
  const std::vector<NameMatch> matches = NameMatcher(target, plan.models, rules).match_quietly(names);
  const LogicalWeights logical(target);
  const auto is_settled = [&](const NamedTensor& item, WeightId id) {
    const Weight& weight = target.at(id);
    if (!item.unreadable.empty()) return is_published || same_raw_bytes(item.raw, weight.raw);
    return !weight.homes.empty() && !is_changeable(TargetRules(logical), id) &&
           target.values_of(weight.homes[0]).has_values_of(item.tensor);
  };
  std::vector<NamedTensor> all = std::exchange(set.tensors, {});
  for (size_t i = 0; i < all.size(); ++i) {
    const std::optional<WeightId>& id = matches[i].id;
    if (all[i].unreadable == kNoValues) continue;
    id&& is_settled(all[i], *id) ? settled.push_back(*id) : set.tensors.push_back(std::move(all[i]));
  }
  set.metadata.erase(kBaseVersionKey);
  return {.set = std::move(set), .is_from_channel = is_published};
}

std::vector<std::string> weights_left_out(const Plan& plan, std::vector<WeightId> settled) {
  const Target& target = plan.source();
  for (const Change& change : plan.changes) settled.push_back(change.id);
  const WeightSpans spans(target, settled);
  const LogicalWeights logical(target);
  std::vector<std::string> names;
  for (const WeightId id : target.tensor_ids(plan.models)) {
    const Weight& weight = target.at(id);
    if (!weight.homes.empty() && weight.byte_count() > 0 && !weight.in_constants() && !logical.is_idle_counter(id) &&
        !logical.quantized().is_accessory(id) && !spans.overlapping(id))
      names.push_back(target.label_of(id));
  }
  std::set<std::pair<WeightId, int64_t>> tables;  // With -1 for all of a buffer.
  for (const Change& change : plan.changes) tables.emplace(change.id, change.window ? change.window->offset : -1);
  for (const QuantizedIndex::Entry& entry : logical.quantized().entries()) {
    const std::optional<Layout>& window = entry.weight->parts[0].window;
    if (window && window->count() > 0 && entry.parts.size() == 1 &&
        std::ranges::count(plan.models, entry.floats.model) > 0 && !tables.contains({entry.parts[0], -1}) &&
        !tables.contains({entry.parts[0], window->offset}))
      names.push_back(logical.target().label_of(entry.floats));
  }
  return names;
}

}  // namespace pt2kit
