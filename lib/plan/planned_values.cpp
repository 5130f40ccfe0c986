#include "lib/plan/planned_values.h"

#include <cmath>

namespace pt2kit {

const Bytes& PlannedValues::bytes_of_storage(size_t storage) {
  Bytes& bytes = storages_[storage];
  if (bytes) return bytes;
  bytes = target_.storages[storage].bytes;
  if (const auto edits = edits_.find(storage); edits != edits_.end() && !edits->second.empty())
    bytes = std::make_shared<EditedBytes>(
        bytes, tallies_ == Tallies::counted ? edits->second : uncounted(edits->second), recent_);
  return bytes;
}

Tensor PlannedValues::of(WeightId id) {
  const StorageView& view = target_.at(id).views.at(0);
  return Tensor::view(view.dtype, bytes_of_storage(view.storage), view.layout);
}

const ViewEdits* PlannedValues::own_edits(WeightId id) {
  const StorageView& view = target_.at(id).views.at(0);
  const Bytes& bytes = bytes_of_storage(view.storage);
  if (bytes == target_.storages[view.storage].bytes) return nullptr;
  return static_cast<const EditedBytes&>(*bytes).edits_of(view.dtype, view.layout);
}

Target PlannedValues::as_target() {
  Target planned = target_;
  for (size_t index = 0; index < planned.storages.size(); ++index) planned.storages[index] = {bytes_of_storage(index)};
  return planned;
}

std::set<float> global_scales_in(const Plan& plan, PlannedValues& planned,
                                 std::span<const QuantizedIndex::Entry* const> entries) {
  std::set<float> scales;
  for (const QuantizedIndex::Entry* entry : entries) {
    const WeightId id = entry->id_of(QuantizedPart::Role::global_scale);
    if (plan.source().at(id).views.empty() || plan.source().at(id).is_placeholder() ||
        plan.source().holds_nothing_of(id))
      continue;
    const auto scale = static_cast<float>(numbers_of(planned.of(id)).at(0));
    if (std::isfinite(scale)) scales.insert(scale);
  }
  return scales;
}

Codes planned_codes(const Plan& plan, PlannedValues& planned, const QuantizedIndex::Entry& entry) {
  const QuantizedWeight& weight = *entry.weight;
  const auto read = [&](const QuantizedPart& part) {
    const Tensor whole = planned.of(entry.parts[static_cast<size_t>(&part - weight.parts.data())]);
    const Bytes& bytes = whole.pieces[0].bytes;
    return bytes == part.values.pieces[0].bytes ? part.values
                                                : Tensor::view(whole.dtype, bytes, part.values.pieces[0].layout);
  };
  const auto changed = plan.graph_scales.find(entry.parts[0]);
  return weight.codes_from(read, changed == plan.graph_scales.end() ? weight.graph_scale : changed->second);
}

}  // namespace pt2kit
