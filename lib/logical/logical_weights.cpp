#include "lib/logical/logical_weights.h"

#include <algorithm>
#include "formats/support/text.h"
#include "lib/logical/weight_spans.h"

namespace pt2kit {
namespace {

/// Whether `copy` has the size of `weight` once quantized or frozen.
bool could_be_copy_of(const Weight& copy, const Weight& weight) {
  const Shape& shape = copy.meta.layout.shape;
  const Shape& original = weight.meta.layout.shape;
  const bool is_derived = is_frozen(copy) || could_be_codes(copy.meta.dtype);
  if (!is_derived || shape.size() < 2 || original.size() < 2 || !is_floating(weight.meta.dtype)) return false;
  const auto count = static_cast<uint64_t>(weight.meta.layout.count());
  const uint64_t bytes = copy.byte_count();
  return copy.meta.layout.count() == weight.meta.layout.count() || bytes == count || bytes * 2 == count ||
         bytes * 4 == count || (is_narrow(copy.meta.dtype) && shape[0] == original[0]);
}

TensorSet names_and_shapes(const Model& model) {
  TensorSet set;
  for (const Weight& weight : model.weights)
    set.tensors.push_back({weight.name, {weight.meta.dtype, weight.meta.layout.shape, {}}});
  for (const std::string& name : model.unmatched_xl) set.tensors.push_back({name, {}});
  return set;
}

}  // namespace

LogicalWeights::Listing::Listing(const Model& model) : set(names_and_shapes(model)), scales(set) {}

LogicalWeights::LogicalWeights(const Target& target) : quantized_(target), target_(quantized_.target()) {
  for (size_t index = 0; index < target.models.size(); ++index) models_.push_back(study(target, index));
  for (const QuantizedIndex::Entry& entry : quantized_.entries()) {
    ModelFacts& facts = models_[entry.floats.model];
    facts.uses.push_back(use_of(entry.parts[0]));
    WeightFlow flow;
    for (const WeightId part : entry.parts) {
      if (flow.orientation == Orientation::unknown) flow.orientation = orientation_of(part);
    }
    if (!facts.flows.empty()) facts.flows.push_back(flow);
  }
}

LogicalWeights::ModelFacts LogicalWeights::study(const Target& target, size_t index) {
  const Model& model = target.models[index];
  ModelFacts facts{.uses = std::vector(model.weights.size(), Use::unknown)};
  facts.has_frozen_code = std::ranges::any_of(model.weights, [](const Weight& weight) {
    return weight.takers == Weight::Takers::code_only && is_frozen(weight) && !weight.meta.opaque.empty();
  });
  if (!model.program) return facts;
  facts.flows = trace_weights(model);
  std::vector<WeightId> read;
  std::vector<WeightId> unread;
  for (size_t i = 0; i < model.weights.size(); ++i) {
    const WeightFlow& flow = facts.flows[i];
    if (model.weights[i].takers == Weight::Takers::code_only) continue;
    facts.uses[i] = flow.is_written ? Use::written : flow.is_read ? Use::read : Use::unread;
    (flow.is_read ? read : unread).push_back({index, i});
    for (const std::string_view module : flow.readers) facts.read_by.emplace(module, i);
    if (flow.is_read && is_frozen(model.weights[i])) facts.frozen.emplace(model.weights[i].meta.layout.shape, i);
  }
  if (unread.empty()) return facts;
  const WeightSpans read_spans(target, read);
  for (const WeightId id : unread) {
    const auto other = read_spans.overlapping(id);
    if (!other) continue;
    facts.uses[id.weight] = facts.uses[other->weight];
    if (target.at(id).views[0].layout.same_view(target.at(*other).views[0].layout))
      facts.flows[id.weight] = facts.flows[other->weight];
  }
  return facts;
}

Orientation LogicalWeights::orientation_of(WeightId id) const {
  return use_of(id) == Use::unknown ? Orientation::unknown : models_[id.model].flows[id.weight].orientation;
}

std::string LogicalWeights::scale_of(WeightId id) const {
  if (!target_.at(id).is_tensor()) return {};
  const Listing& listing = listings_.try_emplace(id.model, target_.models[id.model]).first->second;
  const NamedTensor& item = listing.set.tensors[id.weight];
  if (use_of(id) == Use::unknown) return listing.scales.scale_of(item);
  if (std::string named = listing.scales.named_scale_of(item); !named.empty()) return named;
  const WeightFlow& flow = models_[id.model].flows[id.weight];
  for (const size_t index : flow.factors) {
    const Weight& other = target_.at({id.model, index});
    // Codes that are multiplied by floats are scaled by them, whatever their shape.
    const bool scales_codes = is_narrow(item.tensor.dtype) && is_floating(other.meta.dtype);
    if (scales_codes || could_scale(other.meta.dtype, other.meta.layout.shape, item.tensor.shape)) return other.name;
  }
  return is_narrow(item.tensor.dtype) && !flow.scaled_in.empty() ? fmt::format("(a number given to {})", flow.scaled_in)
                                                                 : "";
}

bool LogicalWeights::is_trained(WeightId id) const {
  const Weight& weight = target_.at(id);
  return !weight.is_tensor() || quantized().holder_of(id) != nullptr ||
         (weight.kind == WeightKind::parameter && (is_floating(weight.meta.dtype) || is_narrow(weight.meta.dtype)));
}

bool LogicalWeights::is_idle_counter(WeightId id) const {
  return use_of(id) == Use::unread && leaf_name(target_.at(id).name) == "num_batches_tracked";
}

std::optional<WeightId> LogicalWeights::traced_tie_of(WeightId id) const {
  const Weight& weight = target_.at(id);
  if (use_of(id) != Use::unread || weight.kind != WeightKind::parameter) return std::nullopt;
  std::vector<WeightId> partners;
  for (auto [read, end] = models_[id.model].read_by.equal_range(parent_module(weight.name)); read != end; ++read) {
    const Weight& other = target_.at({id.model, read->second});
    if (other.kind == WeightKind::parameter && !is_within(other.name, read->first) &&
        leaf_name(other.name) == leaf_name(weight.name) && other.meta.dtype == weight.meta.dtype &&
        other.meta.layout.shape == weight.meta.layout.shape)
      partners.push_back({id.model, read->second});
  }
  return partners.size() == 1 ? std::optional(partners[0]) : std::nullopt;
}

std::optional<WeightId> LogicalWeights::derived_copy_of(WeightId id) const {
  const Weight& weight = target_.at(id);
  const ModelFacts& facts = models_[id.model];
  for (auto [read, end] = facts.read_by.equal_range(parent_module(weight.name)); read != end; ++read) {
    if (could_be_copy_of(target_.at({id.model, read->second}), weight)) return WeightId{id.model, read->second};
  }
  const auto frozen = facts.frozen.find(weight.meta.layout.shape);
  if (frozen == facts.frozen.end() || !is_floating(weight.meta.dtype)) return std::nullopt;
  return WeightId{id.model, frozen->second};
}

}  // namespace pt2kit
