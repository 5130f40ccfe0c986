#include "lib/logical/quantized_index.h"

#include <algorithm>
#include "formats/support/fail.h"
#include "lib/logical/find_quantized.h"
#include "lib/logical/scales.h"

namespace pt2kit {

QuantizedIndex::QuantizedIndex(const Target& target) : stored_(target) {
  for (size_t model = 0; model < target.models.size(); ++model) add_model(model);
}

void QuantizedIndex::add_model(size_t model) {
  const QuantizedWeights found = find_quantized(stored_, model);
  if (found.empty()) return;
  std::vector<Weight>& weights = (extended_ ? *extended_ : extended_.emplace(stored_)).models[model].weights;
  const std::vector<WeightId> ids = stored_.tensor_ids({model});
  std::unordered_map<std::string, WeightId> by_name;
  std::multimap<std::string, WeightId> by_alias;
  for (const WeightId id : ids) {
    const Weight& weight = stored_.at(id);
    by_name.emplace(weight.name, id);
    if (!weight.views.empty()) by_alias.emplace(stored_.values_of(weight.views[0]).alias_key(), id);
  }
  std::map<std::string, std::vector<Entry*>> fusions;
  for (const auto& weight : found) {
    Entry& entry = entries_.emplace_back(Entry{weight, {model, weights.size()}, {}});
    if (weight->part(QuantizedPart::Role::global_scale) != nullptr)
      fusions[weight->fusion.empty() ? weight->name : weight->fusion].push_back(&entry);
    for (const QuantizedPart& part : weight->parts) holders_.emplace(entry.parts.emplace_back(ids[part.index]), &entry);
    for (const size_t index : weight->accessories) accessories_.emplace(ids[index], weight.get());
    Weight floats{.name = weight->name, .kind = stored_.at(entry.parts[0]).kind, .content = Weight::Content::decoded};
    std::tie(floats.meta.dtype, floats.meta.layout) = std::pair(DType::float32, Layout::row_major(weight->shape));
    weights.push_back(std::move(floats));

    std::set<WeightId> namers;
    for (const std::string& name : {weight->name, weight->second_name}) {
      if (name.empty()) continue;
      const auto [named, is_new] = by_name.emplace(name, entry.floats);
      if (is_new) new_names_.emplace(std::pair(model, name), entry.floats);
      namers.insert(named->second);
    }
    if (const QuantizedPart* left = weight->part(QuantizedPart::Role::floats)) {
      for (auto [tied, end] = by_alias.equal_range(left->values.alias_key()); tied != end; ++tied)
        namers.insert(tied->second);
    }
    for (const WeightId id : namers) named_[id].push_back(&entry);
  }
  for (const auto& [key, fused] : fusions) {
    for (Entry* entry : fused) entry->fused.assign(fused.begin(), fused.end());
  }
}

std::span<const QuantizedIndex::Entry* const> QuantizedIndex::named_by(WeightId id) const {
  const auto found = named_.find(id);
  return found == named_.end() ? std::span<const Entry* const>() : found->second;
}

std::vector<WeightId> QuantizedIndex::named_ids(const std::vector<size_t>& models) const {
  std::vector<WeightId> ids = stored_.tensor_ids(models);
  for (const auto& [key, id] : new_names_) {
    if (std::ranges::count(models, id.model) > 0 && target().at(id).name == key.second) ids.push_back(id);
  }
  return ids;
}

}  // namespace pt2kit
