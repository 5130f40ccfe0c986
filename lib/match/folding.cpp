#include "lib/match/folding.h"

#include <algorithm>
#include "formats/support/text.h"
#include "lib/logical/find_quantized.h"
#include "lib/logical/scales.h"
#include "lib/match/name_matcher.h"
#include "lib/match/tensor_map.h"
#include "lib/match/tensor_pairs.h"

namespace pt2kit {
namespace {

/// A map may fit only the parts, or only the folded weights. Whether it fits what is chosen shows later.
TensorSet mapped_if_possible(const TensorSet& set, const NameRules& rules, InputFiles& files) {
  try {
    return mapped(set, rules.map, files);
  } catch (const Error&) {
    return {set.name, {}};
  }
}

std::vector<std::string> stored_names_of(const NamedTensor& item) {
  return item.stored_as.empty() ? std::vector{item.name} : item.stored_as;
}

/// By its name in the file, the weight that takes each tensor.
std::unordered_map<std::string, WeightId> takers_of(const TensorSet& set, const NameMatcher& matcher) {
  std::vector<std::string> names;
  for (const NamedTensor& item : set.tensors) names.push_back(item.name);
  const std::vector<NameMatch> matches = matcher.match_quietly(names);
  std::unordered_map<std::string, WeightId> takers;
  for (size_t i = 0; i < matches.size(); ++i) {
    const std::optional<WeightId>& id = matches[i].id;
    if (!id) continue;
    for (const std::string& name : stored_names_of(set.tensors[i])) takers.emplace(name, *id);
  }
  return takers;
}

/// Whether a weight's parts mean the same in the target, where `holder` has the codes that they replace.
bool do_parts_suffice(const QuantizedWeight& weight, const QuantizedIndex::Entry* holder) {
  if (weight.graph_scale) return false;  // It would stay behind.
  if (holder == nullptr || !holder->weight->is_known() || weight.recipe.empty() || weight.parts[0].window) return true;
  return holder->weight->shape != weight.shape || holder->weight->has_layout_of(weight);  // A map may join several.
}

bool is_chosen_by_part(const QuantizedWeight& weight, const NameRules& rules) {
  return !rules.only.empty() && !matches_weight(rules.only, weight.model, weight.name) &&
         std::ranges::any_of(weight.parts,
                             [&](const QuantizedPart& part) { return matches_any(rules.only, part.name); });
}

/// One side of a comparison.
struct FoldingSide {
  explicit FoldingSide(const TensorSet& set) : weights(find_quantized(set)) {
    for (const auto& weight : weights) codes.insert(weight->parts[0].name);
  }

  QuantizedWeights weights;
  NameSet codes;
  /// For each tensor that the other side has in the same dtype, its name there.
  std::unordered_map<std::string, std::string> partners;
};

void find_partners(const TensorSet& old_set, const TensorSet& new_set, const NameRules& rules, FoldingSide& before,
                   FoldingSide& after) {
  std::vector<std::string> ignored;
  for (const TensorPair& pair :
       pair_tensors(old_set, new_set, {.rename = rules.rename, .rename_regex = rules.rename_regex}, ignored)) {
    if (pair.old_side == nullptr || pair.new_side == nullptr ||
        pair.old_side->tensor.dtype != pair.new_side->tensor.dtype)
      continue;
    for (const std::string& name : stored_names_of(*pair.new_side)) {
      before.partners.emplace(pair.old_side->name, name);
      after.partners.emplace(name, pair.old_side->name);
    }
  }
}

}  // namespace

TensorSet mapped_for(const QuantizedIndex& index, const std::vector<size_t>& models, TensorSet set,
                     const NameRules& rules, InputFiles& files) {
  const QuantizedWeights weights = find_quantized(set);
  if (weights.empty()) return mapped(std::move(set), rules.map, files);
  const NameMatcher matcher(index, models, rules);
  const auto all = [](const QuantizedWeight&) { return true; };
  const auto parts_taken = takers_of(mapped_if_possible(set, rules, files), matcher);
  const auto wholes_taken = takers_of(mapped_if_possible(folded(set, weights, all), rules, files), matcher);
  const auto is_folded = [&](const QuantizedWeight& weight) {
    if (matches_weight(rules.exclude, weight.model, weight.name)) return true;
    const auto taken = static_cast<size_t>(std::ranges::count_if(
        weight.parts, [&](const QuantizedPart& part) { return parts_taken.contains(part.name); }));
    const auto codes = parts_taken.find(weight.parts[0].name);
    if (codes != parts_taken.end() && index.target().at(codes->second).meta.dtype == weight.parts[0].values.dtype) {
      const auto is_left_out = [&](const QuantizedPart& part) { return matches_any(rules.exclude, part.name); };
      if (!weight.is_known() || std::ranges::any_of(weight.parts, is_left_out)) return false;
      if (taken == weight.parts.size() && do_parts_suffice(weight, index.holder_of(codes->second))) return false;
    }
    return taken == 0 || wholes_taken.contains(label_in_set(weight));
  };
  return mapped(folded(std::move(set), weights, is_folded), rules.map, files);
}

void fold_sides(TensorSet& old_set, TensorSet& new_set, const NameRules& rules, InputFiles& files) {
  FoldingSide before(old_set);
  FoldingSide after(new_set);
  if (before.weights.empty() && after.weights.empty()) return;
  if (!rules.map.empty()) find_partners(old_set, mapped_if_possible(new_set, rules, files), rules, before, after);
  find_partners(old_set, new_set, rules, before, after);
  const auto fold = [&](TensorSet& set, const FoldingSide& own, const FoldingSide& other) {
    set = folded(std::move(set), own.weights, [&](const QuantizedWeight& weight) {
      if (is_chosen_by_part(weight, rules)) return false;
      if (!std::ranges::all_of(weight.parts,
                               [&](const QuantizedPart& part) { return own.partners.contains(part.name); }))
        return true;
      return weight.is_known() && other.codes.contains(own.partners.at(weight.parts[0].name));
    });
  };
  fold(old_set, before, after);
  fold(new_set, after, before);
}

}  // namespace pt2kit
