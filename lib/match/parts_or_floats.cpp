#include "lib/match/parts_or_floats.h"

#include <algorithm>

#include "formats/support/text.h"
#include "lib/logical/find_quantized.h"
#include "lib/logical/scales.h"
#include "lib/match/name_conversion.h"
#include "lib/match/tensor_map.h"
#include "lib/match/tensor_pairs.h"

namespace pt2kit {
namespace {

/// A map may fit only the parts or only the floats, so a trial that fails gives an empty set. The final mapping reports
/// any real fault.
TensorSet try_map(const TensorSet& set, const NameRules& rules, InputFiles& files) {
  try {
    return mapped(set, rules.map, files);
  } catch (const Error&) {
    return {set.name, {}};
  }
}

std::vector<std::string> stored_names_of(const NamedTensor& item) {
  return item.stored_as.empty() ? std::vector{item.name} : item.stored_as;
}

bool has_part_matching(const QuantizedWeight& weight, const std::vector<std::string>& globs) {
  return std::ranges::any_of(weight.parts, [&](const QuantizedPart& part) { return matches_any(globs, part.name); });
}

/// The target's weight that each tensor of a source matches, by the tensor's name in its file.
using Matches = std::unordered_map<std::string, WeightId>;

Matches matches_of(const TensorSet& set, const NameMatcher& matcher) {
  std::vector<SourceItem> items;
  for (const NamedTensor& item : set.tensors) items.push_back(whole_item(item));
  ConvertedValues values;
  Faults ignored;
  std::vector<std::string> no_notes;
  items = converted_items(std::move(items), set, matcher, values, ignored, no_notes);
  const std::vector<NameMatch> found = match_items(items, matcher, ignored, no_notes);
  Matches matches;
  for (size_t i = 0; i < found.size(); ++i) {
    const std::optional<WeightId>& id = found[i].id;
    if (!id) continue;
    for (const std::string& name : stored_names_of(*items[i].values)) matches.emplace(name, *id);
  }
  return matches;
}

/// Whether a weight's parts mean the same in the target, where `holder` has the codes that they replace.
bool do_parts_suffice(const QuantizedWeight& weight, const QuantizedIndex::Entry* holder) {
  if (weight.graph_scale) return false;  // A scale in the source's graph would stay behind.
  if (holder == nullptr || !holder->weight->is_known() || weight.recipe.empty() || weight.parts[0].window) return true;
  const bool is_joined_by_map = holder->weight->shape != weight.shape;
  return is_joined_by_map || holder->weight->has_layout_of(weight);
}

/// Decides how a target takes each quantized weight of a source, from what would match either way.
struct TargetChoice {
  const QuantizedIndex& index;
  const NameRules& rules;
  Matches as_parts;
  Matches as_floats;

  bool wants_floats(const QuantizedWeight& weight) const {
    // An excluded weight is dequantized so that its parts go with its name.
    if (matches_weight(rules.exclude, weight.model, weight.name)) return true;
    if (takes_parts_unchanged(weight)) return false;
    return matched_parts(weight) == 0 || as_floats.contains(label_in_set(weight));
  }

  size_t matched_parts(const QuantizedWeight& weight) const {
    return static_cast<size_t>(
        std::ranges::count_if(weight.parts, [&](const QuantizedPart& part) { return as_parts.contains(part.name); }));
  }

  bool takes_parts_unchanged(const QuantizedWeight& weight) const {
    const auto codes = as_parts.find(weight.parts[0].name);
    if (codes == as_parts.end() || index.target().at(codes->second).meta.dtype != weight.parts[0].values.dtype)
      return false;
    if (!weight.is_known() || has_part_matching(weight, rules.exclude)) return true;
    return matched_parts(weight) == weight.parts.size() && do_parts_suffice(weight, index.holder_of(codes->second));
  }
};

/// One side of a comparison.
struct ComparedSide {
  explicit ComparedSide(const TensorSet& set) : weights(find_quantized(set)) {
    for (const auto& weight : weights) codes.insert(weight->parts[0].name);
  }

  QuantizedWeights weights;
  NameSet codes;
  /// The other side's name for each tensor that both sides have in the same dtype.
  std::unordered_map<std::string, std::string> partners;
};

void find_partners(const TensorSet& old_set, const TensorSet& new_set, const NameRules& rules, ComparedSide& before,
                   ComparedSide& after) {
  std::vector<std::string> ignored;
  ConvertedValues values;
  for (const TensorPair& pair :
       pair_tensors(old_set, new_set, {.rename = rules.rename, .rename_regex = rules.rename_regex}, values, ignored)) {
    if (pair.old_side == nullptr || pair.new_side == nullptr ||
        pair.old_side->tensor.dtype != pair.new_side->tensor.dtype)
      continue;
    for (const std::string& name : stored_names_of(*pair.new_side)) {
      before.partners.emplace(pair.old_side->name, name);
      after.partners.emplace(name, pair.old_side->name);
    }
  }
}

bool is_compared_as_floats(const QuantizedWeight& weight, const ComparedSide& own, const ComparedSide& other,
                           const NameRules& rules) {
  const bool is_chosen_by_part =
      !matches_weight(rules.only, weight.model, weight.name) && has_part_matching(weight, rules.only);
  if (is_chosen_by_part) return false;
  const auto has_partner = [&](const QuantizedPart& part) { return own.partners.contains(part.name); };
  if (!std::ranges::all_of(weight.parts, has_partner)) return true;
  return weight.is_known() && other.codes.contains(own.partners.at(weight.parts[0].name));
}

void dequantize_side(TensorSet& set, const ComparedSide& own, const ComparedSide& other, const NameRules& rules) {
  set = dequantized(std::move(set), own.weights,
                    [&](const QuantizedWeight& weight) { return is_compared_as_floats(weight, own, other, rules); });
}

}  // namespace

TensorSet mapped_for(const QuantizedIndex& index, const std::vector<size_t>& models, TensorSet set,
                     const NameRules& rules, InputFiles& files) {
  const QuantizedWeights weights = find_quantized(set);
  if (weights.empty()) return mapped(std::move(set), rules.map, files);

  const NameMatcher matcher(index, models, rules);
  const TensorSet all_floats = dequantized(set, weights, [](const QuantizedWeight&) { return true; });
  const TargetChoice choice{.index = index,
                            .rules = rules,
                            .as_parts = matches_of(try_map(set, rules, files), matcher),
                            .as_floats = matches_of(try_map(all_floats, rules, files), matcher)};
  set =
      dequantized(std::move(set), weights, [&](const QuantizedWeight& weight) { return choice.wants_floats(weight); });
  return mapped(std::move(set), rules.map, files);
}

void dequantize_sides(TensorSet& old_set, TensorSet& new_set, const NameRules& rules, InputFiles& files) {
  ComparedSide before(old_set);
  ComparedSide after(new_set);
  if (before.weights.empty() && after.weights.empty()) return;

  if (!rules.map.empty()) find_partners(old_set, try_map(new_set, rules, files), rules, before, after);
  find_partners(old_set, new_set, rules, before, after);
  dequantize_side(old_set, before, after, rules);
  dequantize_side(new_set, after, before, rules);
}

}  // namespace pt2kit
