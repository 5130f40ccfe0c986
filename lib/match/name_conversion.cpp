#include "lib/match/name_conversion.h"

#include <algorithm>

#include "formats/checkpoint/model_config.h"
#include "formats/support/text.h"
#include "formats/transformers/tables.h"
#include "lib/match/layout_conversion.h"

namespace pt2kit {
namespace {

using Known = NameMatcher::Known;

/// What each name of one side is in the loaded model.
using Reading = std::vector<LoadedName>;

/// The ways to read one side: as the loaded model's own names, and as stored names if that makes a difference.
std::vector<Reading> readings_of(const std::vector<std::string>& names, const LoadRules& rules) {
  std::vector<Reading> readings(2);
  for (const std::string& name : names) {
    readings[0].push_back({{name}});
    readings[1].push_back(rules.loaded_name(name));
  }
  if (readings[0] == readings[1]) readings.pop_back();
  return readings;
}

/// One way to pair the source's names with the target's.
struct Pairing {
  using Index = std::unordered_map<std::string_view, std::vector<LoadedItem>>;

  const Index* source;
  const Reading* target;
  // One side may have the prefix of the base model where the other does not.
  std::string_view source_prefix;
  std::string_view target_prefix;

  LoadedItems items_for(std::string_view name) const {
    if (!name.starts_with(target_prefix)) return {};
    name.remove_prefix(target_prefix.size());
    const auto found =
        source_prefix.empty() ? source->find(name) : source->find(std::string(source_prefix).append(name));
    return found == source->end() ? LoadedItems() : found->second;
  }

  size_t weights_reached() const {
    return static_cast<size_t>(std::ranges::count_if(*target, [&](const LoadedName& weight) {
      return std::ranges::any_of(weight.names, [&](const std::string& name) { return !items_for(name).empty(); });
    }));
  }
};

/// The item that lies in the loaded model just as a weight does, so that only its name differs. Null if there is none.
const SourceItem* item_like(const LoadedName& weight, const Shape& shape, LoadedItems items) {
  const auto plain = [](LoadedLayout layout) {
    return layout == LoadedLayout::transposed_to_fit ? LoadedLayout::same : layout;
  };
  for (const auto& [item, loaded, chunk] : items) {
    if (plain(loaded->layout) != plain(weight.layout) || loaded->expert != weight.expert || loaded->part != weight.part)
      continue;
    const bool may_turn = plain(loaded->layout) != loaded->layout || plain(weight.layout) != weight.layout;
    return may_turn && item->form == Form::whole && item->shape != shape ? nullptr : item;
  }
  return nullptr;
}

/// Converts the items that are meant for one model of the target.
class ModelConversion {
 public:
  ModelConversion(const NameRules& rules, ConvertedValues& values, Faults& faults)
      : rules_(rules), values_(values), faults_(faults) {}

  void add_weight(const Known& weight) {
    weights_.push_back(&weight);
    weight_names_.push_back(without_wrappers(weight.name));
  }

  void add_item(const SourceItem& item, std::string name) {
    items_.push_back(&item);
    item_names_.push_back(std::move(name));
  }

  bool has_items() const { return !items_.empty(); }

  /// Returns an item for each weight that the source reaches.
  std::vector<SourceItem> run(const LoadRules& source_rules, const LoadRules& target_rules) {
    const std::vector<Reading> of_source = readings_of(item_names_, source_rules);
    const std::vector<Reading> of_target = readings_of(weight_names_, target_rules);
    std::deque<Pairing::Index> indices;
    for (const Reading& reading : of_source) indices.push_back(index_of(reading));
    const std::string source_prefix = source_rules.prefix() + ".";
    const std::string target_prefix = target_rules.prefix() + ".";

    // Of the pairings that reach the most weights, the first changes the fewest names.
    Pairing best{&indices[0], of_target.data(), {}, {}};
    size_t most = 0;
    using Prefixes = std::pair<std::string_view, std::string_view>;
    for (const auto& [of_items, of_weights] : {Prefixes(), Prefixes(source_prefix, ""), Prefixes("", target_prefix)}) {
      for (const Pairing::Index& index : indices) {
        for (const Reading& reading : of_target) {
          const Pairing pairing{&index, &reading, of_items, of_weights};
          if (const size_t count = most == weights_.size() ? 0 : pairing.weights_reached(); count > most)
            std::tie(best, most) = std::pair(pairing, count);
        }
      }
    }
    std::vector<SourceItem> converted;
    for (size_t i = 0; i < weights_.size(); ++i) convert(*weights_[i], (*best.target)[i], best, converted);
    check_nothing_is_left();
    return converted;
  }

  /// Whether `run` has taken an item, or has refused it.
  bool has_used(const SourceItem& item) const { return unplaced_.contains(&item); }

 private:
  Pairing::Index index_of(const Reading& reading) const {
    Pairing::Index index;
    for (size_t i = 0; i < items_.size(); ++i) {
      for (size_t chunk = 0; chunk < reading[i].names.size(); ++chunk)
        index[reading[i].names[chunk]].push_back({items_[i], &reading[i], chunk});
    }
    return index;
  }

  void convert(const Known& weight, const LoadedName& loaded, const Pairing& pairing, std::vector<SourceItem>& out) {
    std::vector<LoadedItems> items;
    for (const std::string& name : loaded.names) items.push_back(pairing.items_for(name));
    if (std::ranges::all_of(items, &LoadedItems::empty)) return;
    if (const SourceItem* same = item_like(loaded, weight.shape, items[0])) {
      // Two names for one weight are left to the matcher, which says so or prefers the nearer.
      if (loaded.layout != LoadedLayout::stacked && items[0].size() > 1) return;
      unplaced_[same] = 0;
      out.emplace_back(*same).converted = &weight;
      return;
    }
    // A source with the same layout may well lack some experts.
    if (loaded.layout == LoadedLayout::stacked && items[0][0].loaded->layout == loaded.layout) return;
    uint64_t placed = UINT64_MAX;
    try {
      check_selected_alike(items);
      SourceItem& item = out.emplace_back(item_in_layout(loaded, weight.shape, items, values_));
      item.converted = &weight;
      placed = item.elements;
    } catch (const Error& error) {
      faults_.add_error(weight.name, error);
    }
    for (const LoadedItems some : items) {
      for (const LoadedItem& one : some) {
        uint64_t& left = unplaced_.try_emplace(one.item, one.item->elements).first->second;
        left -= std::min(left, placed);
      }
    }
  }

  void check_selected_alike(const std::vector<LoadedItems>& items) const {
    if (rules_.only.empty() && rules_.exclude.empty()) return;
    std::set<std::pair<bool, bool>> verdicts;
    for (const LoadedItems some : items) {
      for (const LoadedItem& one : some)
        verdicts.emplace(matches_any(rules_.only, one.item->name), matches_any(rules_.exclude, one.item->name));
    }
    if (verdicts.size() > 1) refuse("it is fused from several tensors, and --only or --exclude chooses some of them");
  }

  void check_nothing_is_left() {
    for (const SourceItem* item : items_) {
      if (const auto left = unplaced_.find(item); left != unplaced_.end() && left->second > 0)
        faults_.add("{}: it is fused from several tensors, and the target has only some of them", item->name);
    }
  }

  const NameRules& rules_;
  ConvertedValues& values_;
  Faults& faults_;
  std::vector<const Known*> weights_;
  std::vector<std::string> weight_names_;
  std::vector<const SourceItem*> items_;
  std::vector<std::string> item_names_;
  std::unordered_map<const SourceItem*, uint64_t>
      unplaced_;  // The elements of each used item that no weight has taken.
};

/// The model of the target that a name is for, and the name within that model.
std::optional<std::pair<std::string, std::string>> address_of(const std::string& name, const NameMatcher& target) {
  const std::map<std::string, SchemeClues>& models = target.clues();
  if (const size_t colon = name.find(':'); colon != std::string::npos) {
    if (!models.contains(name.substr(0, colon))) return std::nullopt;
    return std::pair(name.substr(0, colon), without_wrappers(name.substr(colon + 1)));
  }
  std::string bare = without_wrappers(name);
  for (const auto& [model, clues] : models) {
    if (clues.module.empty() || !bare.starts_with(clues.module + ".")) continue;
    // sentence-transformers keeps a transformers model in one of these two attributes.
    bare = without_wrappers(bare.substr(clues.module.size() + 1));
    if (bare.starts_with("auto_model.") || bare.starts_with("model.")) bare.erase(0, bare.find('.') + 1);
    return std::pair(model, bare);
  }
  const Known& first = target.known().front();
  return first.is_main || models.size() == 1 ? std::optional(std::pair(first.model, bare)) : std::nullopt;
}

/// The source's own config for a model of the target, or null.
Json source_config_for(const TensorSet& source, const std::string& model) {
  const auto clues = source.clues.contains(model) ? source.clues.find(model) : source.clues.find("");
  return clues == source.clues.end() ? Json() : model_config_of(clues->second);
}

/// Whether every item finds a weight by its own name, and no such weight may be stored transposed.
bool fits_as_it_is(const std::vector<SourceItem>& items, const std::vector<NameMatch>& found,
                   const NameMatcher& target) {
  std::map<WeightId, const Shape*> stacks;
  for (const Known& weight : target.known()) {
    if (weight.shape.size() == 3) stacks.emplace(weight.id, &weight.shape);
  }
  for (size_t i = 0; i < items.size(); ++i) {
    const std::optional<WeightId>& id = found[i].id;
    if (!id && !found[i].skipped_id) return false;
    if (id && items[i].form == Form::whole && stacks.contains(*id) && *stacks.at(*id) != items[i].shape) return false;
  }
  return true;
}

}  // namespace

std::vector<SourceItem> converted_items(std::vector<SourceItem> items, const TensorSet& source,
                                        const NameMatcher& target, ConvertedValues& values, Faults& faults,
                                        std::vector<std::string>& notes) {
  const auto has_config = [](const auto& entry) {
    return !entry.second.model_config.empty() || !entry.second.module.empty();
  };
  if (target.known().empty() ||
      (std::ranges::none_of(source.clues, has_config) && std::ranges::none_of(target.clues(), has_config)))
    return items;
  Faults ignored;
  std::vector<std::string> no_notes;
  const std::vector<NameMatch> found = match_items(items, target, ignored, no_notes);
  if (fits_as_it_is(items, found, target)) return items;

  std::map<std::string, ModelConversion> models;
  for (const Known& weight : target.known())
    models.try_emplace(weight.model, target.rules(), values, faults).first->second.add_weight(weight);
  for (size_t i = 0; i < items.size(); ++i) {
    // The user's own rules decide where an item goes that they lead to a weight.
    if (target.has_renames() && found[i].id) continue;
    if (auto address = address_of(found[i].name, target); address && models.contains(address->first))
      models.at(address->first).add_item(items[i], std::move(address->second));
  }
  std::vector<SourceItem> result;
  for (auto& [model, conversion] : models) {
    if (!conversion.has_items()) continue;
    const Json theirs = source_config_for(source, model);
    const Json own = target.clues().contains(model) ? model_config_of(target.clues().at(model)) : Json();
    const LoadRules target_rules(model_type_of(own).empty() ? theirs : own);
    const bool has_own_rules = !model_type_of(theirs).empty() && !model_type_of(own).empty();
    std::ranges::move(conversion.run(has_own_rules ? LoadRules(theirs) : target_rules, target_rules),
                      std::back_inserter(result));
  }
  const auto changed = std::ranges::count_if(result, [](const SourceItem& item) {
    return without_wrappers(item.name) != without_wrappers(item.converted->name) &&
           item.name != item.converted->label();
  });
  if (changed > 0)
    notes.push_back(fmt::format("converted {} as transformers does", counted(static_cast<uint64_t>(changed), "name")));
  for (SourceItem& item : items) {
    if (std::ranges::none_of(models, [&](const auto& entry) { return entry.second.has_used(item); }))
      result.push_back(std::move(item));
  }
  return result;
}

std::vector<NameMatch> match_items(const std::vector<SourceItem>& items, const NameMatcher& target, Faults& faults,
                                   std::vector<std::string>& notes) {
  std::vector<std::string> names;
  std::vector<const Known*> converted;
  for (const SourceItem& item : items) {
    names.push_back(item.name);
    converted.push_back(item.converted);
  }
  return target.match(names, faults, notes, converted);
}

}  // namespace pt2kit
