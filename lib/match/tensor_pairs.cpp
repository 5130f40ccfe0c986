#include "lib/match/tensor_pairs.h"

#include "formats/support/text.h"
#include "lib/match/ignored_tensors.h"
#include "lib/match/ties.h"

namespace pt2kit {
namespace {

using Side = const NamedTensor* TensorPair::*;

/// A checkpoint stores a tie once, and an archive lists every name of it.
void complete_ties(std::vector<TensorPair>& pairs, Side has, Side lacks) {
  const auto is_half = [&](const TensorPair& pair) { return pair.*has != nullptr && pair.*lacks == nullptr; };
  if (std::ranges::none_of(pairs, is_half)) return;
  std::unordered_map<std::string, const NamedTensor*> partners;
  for (const TensorPair& pair : pairs) {
    if (pair.*has != nullptr && pair.*lacks != nullptr && !(pair.*has)->tensor.pieces.empty())
      partners.emplace((pair.*has)->tensor.alias_key(), pair.*lacks);
  }
  for (TensorPair& pair : pairs) {
    const auto partner = is_half(pair) ? partners.find((pair.*has)->tensor.alias_key()) : partners.end();
    if (partner != partners.end()) pair.*lacks = partner->second;
  }
}

/// Whether just one side has a tensor, and a class of either side has no use for it.
bool is_ignored_half(const TensorPair& pair, const IgnoredTensors& ignored) {
  if (pair.old_side != nullptr && pair.new_side != nullptr) return false;
  return ignored.has(pair.name, (pair.old_side != nullptr ? pair.old_side : pair.new_side)->tensor.shape);
}

}  // namespace

std::vector<TensorPair> pair_tensors(const TensorSet& old_set, const TensorSet& new_set, const NameRules& rules,
                                     ConvertedValues& values, std::vector<std::string>& notes,
                                     std::span<const std::string> excluded_files) {
  refuse_named_ties(rules);
  const NameMatcher matcher(old_set, rules);
  std::vector<SourceItem> items;
  for (const NamedTensor& tensor : new_set.tensors) {
    SourceItem& item = items.emplace_back(whole_item(tensor));
    if (!tensor.model.empty() && matcher.is_ambiguous(item.name)) item.name = tensor.model + ":" + item.name;
  }
  Faults faults;
  std::vector<std::string> conversions;  // A conversion is no cause for a warning.
  items = converted_items(std::move(items), new_set, matcher, values, faults, conversions);
  const std::vector<NameMatch> matches = match_items(items, matcher, faults, notes);
  faults.refuse_if_any(fmt::format("cannot match the names of {} to {}", new_set.name, old_set.name));

  for (const TensorSet* set : {&old_set, &new_set})
    notes.insert(notes.end(), set->warnings.begin(), set->warnings.end());
  std::ranges::copy(new_set.idle_map_rules, std::back_inserter(notes));
  for (const std::string& file : excluded_files) matcher.record_file(file);
  matcher.warn_of_idle_rules(notes);

  std::vector<TensorPair> pairs;
  std::vector<bool> selected;
  for (const NamedTensor& item : old_set.tensors) {
    pairs.push_back({item.name, &item});
    selected.push_back(is_selected(item.model, item.bare_name(), rules.only, rules.exclude));
  }
  for (size_t i = 0; i < matches.size(); ++i) {
    const NameMatch& match = matches[i];
    const NamedTensor& item = *items[i].values;
    const auto& id = match.id ? match.id : match.skipped_id;
    if (!id) {
      pairs.push_back({match.name, nullptr, &item});
      selected.push_back(item.model.empty() ? !match.skipped
                                            : is_selected(item.model, item.bare_name(), rules.only, rules.exclude));
    } else if (match.id || pairs[id->weight].new_side == nullptr) {
      // Even a tensor that is left out may stand for a tied name that is selected.
      pairs[id->weight].new_side = &item;
      selected[id->weight] = !match.skipped;
    }
  }
  complete_ties(pairs, &TensorPair::old_side, &TensorPair::new_side);
  complete_ties(pairs, &TensorPair::new_side, &TensorPair::old_side);
  IgnoredTensors ignored;
  for (const TensorSet* set : {&old_set, &new_set}) ignored.add(set->clues);
  std::vector<TensorPair> kept;
  for (size_t i = 0; i < pairs.size(); ++i) {
    if (selected[i] && !is_ignored_half(pairs[i], ignored)) kept.push_back(std::move(pairs[i]));
  }
  if (kept.empty() && !rules.only.empty()) fail_not_found("no tensor matches {}", join(rules.only, " or "));
  return kept;
}

}  // namespace pt2kit
