#include "lib/match/matcher.h"

#include <algorithm>

#include "formats/checkpoint/config_changes.h"
#include "formats/checkpoint/model_config.h"
#include "formats/checkpoint/xor_delta.h"
#include "formats/support/text.h"
#include "formats/tensor/partial.h"
#include "lib/logical/weight_spans.h"
#include "lib/match/copy_finder.h"
#include "lib/match/parts_or_floats.h"
#include "lib/match/tensor_map.h"

namespace pt2kit {
namespace {

/// Whether two weights reach the same bytes, as a tie does whether it is transposed or not.
bool have_same_bytes(const StorageView& a, const StorageView& b) {
  return a.storage == b.storage && a.layout.offset == b.layout.offset && a.layout.extent() == b.layout.extent();
}

bool lies_within(const StorageView& inner, const StorageView& outer) {
  return inner.storage == outer.storage && inner.layout.offset >= outer.layout.offset &&
         inner.layout.extent() <= outer.layout.extent();
}

/// A map is written for whole tensors. If a map would change one of an adapter's layers, the adapter would miss that
/// change.
void check_map_spares_adapter(const DeltaFile& file, const LoraAdapter& adapter, const Path& map, InputFiles& files,
                              Faults& faults) {
  for (const LoraPair& pair : adapter.pairs) {
    const TensorSet probe{file.set.name, {{pair.name, pair.a}}};
    try {
      const NamedTensor result = mapped(probe, map, files).tensors.at(0);
      if (result.name == pair.name && result.tensor.is_alias_of(pair.a)) continue;
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::refused) throw;  // Otherwise the layer is one part of a rule that joins several.
    }
    faults.add("{}: --map would change this layer, and cannot apply to an adapter", pair.name);
    return faults.advise("--rename and --rename-regex change an adapter's names. For more, merge it with PEFT.");
  }
}

}  // namespace

Matcher::Matcher(const LogicalWeights& logical, const std::vector<size_t>& models, bool has_bystanders,
                 const NameRules& rules, InputFiles& files, Faults& faults, ChangeReport& report)
    : logical_(logical),
      target_(logical.target()),
      models_(models),
      has_bystanders_(has_bystanders),
      rules_(rules),
      files_(files),
      faults_(faults),
      report_(report),
      names_(logical.quantized(), models, rules),
      ties_(find_ties(logical, models, names_, rules)) {}

const MatchedSource& Matcher::match(DeltaFile file) {
  check_non_tensors(file.set);
  if (!file.has_files_planned) check_configs(file.set);
  apply_map(file);
  MatchedSource& source = kept_.emplace_back(MatchedSource{std::move(file)});
  sources_.push_back(&source);
  std::ranges::copy(source.file.set.warnings, std::back_inserter(report_.warnings));

  source.items = converted_items(source_items(source.file, names_), source.file.set, names_, source.converted, faults_,
                                 report_.notes);
  match_names(source);
  const std::set<const SourceItem*> repeated = drop_repeats(source);
  follow_ties(source);
  if (source.file.lora) check_ties_stay_whole(source, repeated);
  find_quantized_takers(source);
  return source;
}

void Matcher::apply_map(DeltaFile& file) {
  if (!file.packed && !file.lora) {
    file.set = mapped_for(logical_.quantized(), models_, std::move(file.set), rules_, files_);
    return;
  }
  if (rules_.map.empty()) return;
  files_.open(rules_.map);  // The map counts as an input, so that no output replaces it.
  if (file.lora) check_map_spares_adapter(file, *file.lora, rules_.map, files_, faults_);
  report_.warnings.push_back(
      fmt::format("--map does not apply to {}, which holds no plain tensors to map; --rename does", file.set.name));
}

void Matcher::match_names(MatchedSource& source) {
  const std::vector<NameMatch> found = match_items(source.items, names_, faults_, report_.notes);
  // A name that matches nothing may still be a weight: one that a compiler inlined, or another model's.
  const bool may_hide_weights = target_.has_compiled_code(models_) || has_bystanders_;

  std::vector<const NamedTensor*> taken;
  for (size_t i = 0; i < found.size(); ++i) {
    const SourceItem& item = source.items[i];
    if (const auto& skipped = found[i].skipped_id) skipped_.insert(*skipped);
    if (const auto& id = found[i].id) {
      source.matches.emplace(*id, Match{*id, &item});
      if (item.values != nullptr) taken.push_back(item.values);
    } else if (!item.optional && found[i].skipped) {
      source.leaves_part_out |= found[i].skipped_id || may_hide_weights;
    } else if (!item.optional) {
      source.unused.push_back({&item, found[i].name});
    }
  }
  source.scales.emplace(source.file.set, std::move(taken));
  drop_ignored(source);
}

const IgnoredTensors& Matcher::ignored_by_target() const {
  if (ignored_) return *ignored_;
  ignored_.emplace().add(names_.clues(), kMainModel);
  return *ignored_;
}

// A tensor that the class of either side has no use for is no part of the model.
void Matcher::drop_ignored(MatchedSource& source) const {
  if (source.unused.empty()) return;
  IgnoredTensors ignored = ignored_by_target();
  ignored.add(source.file.set.clues);
  std::erase_if(source.unused, [&](const UnusedItem& unused) {
    return unused.item->form != Form::lora && ignored.has(unused.renamed, unused.item->shape);
  });
}

// A state dict lists every name of a tie, and a checkpoint only one. The result has the items that were repeated.
std::set<const SourceItem*> Matcher::drop_repeats(MatchedSource& source) {
  if (!target_.is_checkpoint || source.unused.empty()) return {};
  CopyFinder finder;
  for (const auto& [id, match] : source.matches)
    finder.add(static_cast<size_t>(match.item - source.items.data()), tensors_of(*match.item, source.file));

  std::set<const SourceItem*> repeated;
  std::erase_if(source.unused, [&](const UnusedItem& unused) {
    const std::vector<Tensor> tensors = tensors_of(*unused.item, source.file);
    // The ranks that hold a tensor judge whether it is a tie.
    if (!tensors.empty() && is_partial(tensors[0]) && held_regions(tensors[0]).empty()) return true;
    std::vector<size_t> copies = finder.copies_of(tensors);
    // A model that was made deeper by repeating layers has equal layers that are no tie.
    std::erase_if(copies, [&](size_t index) {
      const SourceItem& other = source.items[index];
      return without_numbers(other.name) == without_numbers(unused.item->name) &&
             !tensors[0].is_alias_of(tensors_of(other, source.file)[0]);
    });
    if (copies.empty()) return false;
    const SourceItem& original = source.items[copies[0]];
    repeated.insert(&original);
    report_.notes.push_back(fmt::format("{} equals {}, and is taken as tied to it", unused.item->name, original.name));
    return true;
  });
  return repeated;
}

// Some checkpoints store a tied head twice. transformers keeps the tie only while the two copies are equal. The result
// is the name that the source gives, and then the name that it lacks.
std::optional<std::pair<WeightId, WeightId>> Matcher::half_given_head(const MatchedSource& source) const {
  if (!ties_.configured || !ties_.configured->head || source.file.packed) return std::nullopt;
  WeightId given = ties_.configured->embedding;
  WeightId lacking = *ties_.configured->head;
  if (source.matches.contains(lacking)) std::swap(given, lacking);
  return is_copy_left_behind(source, given, lacking) ? std::optional(std::pair(given, lacking)) : std::nullopt;
}

bool Matcher::is_copy_left_behind(const MatchedSource& source, WeightId given, WeightId lacking) const {
  if (!source.matches.contains(given) || source.matches.contains(lacking) || !is_selected(lacking) ||
      target_.at(given).views.empty() || target_.at(lacking).views.empty() || share_elements(target_, given, lacking))
    return false;
  CopyFinder finder;
  finder.add(0, {target_.values_of(target_.at(lacking).views[0])});
  return !finder.copies_of({target_.values_of(target_.at(given).views[0])}).empty();
}

// Some classes tie more than a head, as T5 does its three embeddings, and a checkpoint may store every copy.
void Matcher::follow_declared_ties(const MatchedSource& source, std::map<WeightId, Match>& passed) const {
  if (source.file.packed || source.file.lora) return;
  for (const std::vector<WeightId>& names : ties_.declared) {
    for (const WeightId lacking : names) {
      const auto given =
          std::ranges::find_if(names, [&](WeightId id) { return is_copy_left_behind(source, id, lacking); });
      if (given != names.end()) passed.emplace(lacking, Match{lacking, source.matches.at(*given).item, {}, true});
    }
  }
}

// A tied name that the source lacks takes the item of a name that it has.
void Matcher::follow_ties(MatchedSource& source) const {
  std::map<WeightId, Match> passed;
  std::set<WeightId> done;
  for (const auto& [giver, match] : source.matches) {
    if (!ties_.all.is_tied(giver) || !done.insert(ties_.all.first_of(giver)).second) continue;
    for (const WeightId id : ties_.all.group_of(giver)) {
      if (!share_elements(target_, id, giver)) passed.emplace(id, Match{id, match.item, {}, true});
    }
  }
  if (const auto head = source.file.lora ? std::nullopt : half_given_head(source))
    passed.emplace(head->second, Match{head->second, source.matches.at(head->first).item, {}, true});
  follow_declared_ties(source, passed);
  // A source whose config ties its head stores only the embedding, and means those values for both.
  if (const auto tie = find_stated_tie(logical_, models_, source.file.set);
      tie && tie->head && source.matches.contains(tie->embedding) && is_selected(*tie->head) &&
      !share_elements(target_, *tie->head, tie->embedding))
    passed.emplace(*tie->head, Match{*tie->head, source.matches.at(tie->embedding).item, {}, true});
  source.matches.merge(passed);
}

// PEFT adapts or copies one module, and leaves the others of a tie as they were. One tensor cannot be both. Where
// `ensure_weight_tying` takes effect, which it often does not, the adapter has both names.
void Matcher::check_ties_stay_whole(const MatchedSource& source, const std::set<const SourceItem*>& repeated) {
  const auto split = [&](WeightId changed, const std::string& other, std::string_view reason) {
    faults_.add("{}: the adapter changes it and not {}, but {}", target_.label_of(changed), other, reason);
    faults_.advise(kUntieAdvice);
  };
  if (const auto head = half_given_head(source))
    split(head->first, target_.label_of(head->second), "config.json makes them one tensor");
  if (ties_.configured && !ties_.configured->head) {
    const auto embedding = source.matches.find(ties_.configured->embedding);
    if (embedding != source.matches.end() && !repeated.contains(embedding->second.item))
      split(embedding->first, "the output layer", "config.json makes them one tensor");
  }

  std::vector<WeightId> adapted;
  for (const auto& [id, match] : source.matches) adapted.push_back(id);
  const WeightSpans spans(target_, adapted);
  for (const WeightId id : target_.tensor_ids(models_)) {
    const std::optional<WeightId> other = source.matches.contains(id) ? std::nullopt : spans.overlapping(id);
    if (other && have_same_bytes(target_.at(id).views[0], target_.at(*other).views[0]) &&
        ties_.named.first_of(id) != ties_.named.first_of(*other))
      split(*other, target_.label_of(id), "they are one tensor in the archive");
  }
}

void Matcher::find_quantized_takers(MatchedSource& source) const {
  for (auto& [id, match] : source.matches) {
    const auto takers = logical_.quantized().named_by(id);
    const Weight& weight = target_.at(id);
    const DType from = match.item->dtype;
    const bool is_codes = could_be_codes(weight.meta.dtype);
    const bool gives_stored_form =
        match.item->form == Form::packed || (is_codes && (from == weight.meta.dtype || !is_floating(from)));
    // Floats that come together with their codes are only the floats that PT2E left behind.
    const auto comes_with_codes = [&, own = id](const QuantizedIndex::Entry* entry) {
      return !is_codes && entry->parts[0] != own && source.matches.contains(entry->parts[0]) &&
             !entry->weight->graph_scale;
    };
    if (!weight.is_tensor() || (!gives_stored_form && std::ranges::none_of(takers, comes_with_codes)))
      match.quantized = takers;
  }
}

void Matcher::check_non_tensors(const TensorSet& set) {
  const std::vector<NameMatch> found = names_.match_quietly(set.non_tensors);
  for (size_t i = 0; i < found.size(); ++i) {
    if (found[i].id && leaf_name(set.non_tensors[i]) != "_extra_state")
      faults_.add("{}: its value in {} is no tensor, so the weight would stay as it is", set.non_tensors[i], set.name);
  }
}

// If only weights move, a setting such as `rope_theta` keeps its old value.
void Matcher::check_configs(const TensorSet& set) {
  if (!set.is_folder || !target_.is_checkpoint) return;
  for (const size_t index : models_) {
    const Model& model = target_.models[index];
    const bool is_whole_source = model.is_main || (models_.size() == 1 && set.components.empty());
    const auto clues = set.clues.find(is_whole_source ? "" : model.name);
    if (clues == set.clues.end()) continue;
    judge_lost_settings(model.is_main ? kConfigName : model.name + "/" + kConfigName, set.name,
                        config_changes(model_config_of(model.clues), model_config_of(clues->second)), faults_,
                        report_.warnings);
  }
}

void Matcher::warn_of_idle_rules() const {
  names_.warn_of_idle_rules(report_.warnings);
  std::map<std::string, size_t> idle_in;
  size_t mapped_sources = 0;
  for (const MatchedSource* source : sources_) {
    if (source->file.set.unmapped) ++mapped_sources;
    for (const std::string& rule : source->file.set.idle_map_rules) ++idle_in[rule];
  }
  for (const auto& [rule, count] : idle_in) {
    if (count == mapped_sources) report_.warnings.push_back(rule);
  }
}

bool Matcher::is_selected(WeightId id) const {
  const std::string& model = target_.models[id.model].name;
  const QuantizedIndex::Entry* holder = logical_.quantized().holder_of(id);
  const auto matches = [&](const std::vector<std::string>& globs) {
    return matches_weight(globs, model, target_.at(id).name) ||
           (holder != nullptr && matches_weight(globs, model, holder->weight->name));
  };
  return !skipped_.contains(id) && (rules_.only.empty() || matches(rules_.only)) && !matches(rules_.exclude);
}

std::vector<WeightId> Matcher::left_out(std::span<const MatchedSource* const> sources, Given given) const {
  std::set<WeightId> reached;
  for (const MatchedSource* source : sources) {
    for (const auto& [id, match] : source->matches) {
      if (given == Given::in_full && !match.item->covers_all()) continue;
      reached.insert(id);
      for (const QuantizedIndex::Entry* entry : match.quantized) {
        reached.insert(entry->floats);
        for (size_t i = 0; i < entry->parts.size(); ++i) {
          if (!entry->weight->parts[i].window) reached.insert(entry->parts[i]);
        }
      }
    }
  }
  const WeightSpans spans(target_, {reached.begin(), reached.end()});
  const auto is_reached = [&](WeightId id) {
    if (reached.contains(id)) return true;
    const std::optional<WeightId> other = spans.overlapping(id);
    return other && (given == Given::in_part || lies_within(target_.at(id).views[0], target_.at(*other).views[0]));
  };

  std::vector<WeightId> ids;
  const QuantizedIndex& quantized = logical_.quantized();
  for (const WeightId id : target_.tensor_ids(models_)) {
    const Weight& weight = target_.at(id);
    const QuantizedIndex::Entry* holder = quantized.holder_of(id);
    const bool holds_tables = holder != nullptr && holder->weight->parts[0].window;
    if (weight.byte_count() > 0 && !weight.in_constants() && !holds_tables && !logical_.is_idle_counter(id) &&
        !quantized.is_accessory(id) && !target_.holds_nothing_of(id) && !is_reached(id) &&
        !ignored_by_target().has(target_.label_of(id), weight.meta.layout.shape))
      ids.push_back(id);
  }
  // Each table of a buffer is a weight of its own.
  for (const QuantizedIndex::Entry& entry : quantized.entries()) {
    const std::optional<Layout>& window = entry.weight->parts[0].window;
    const auto is_given = [&](WeightId id) { return reached.contains(id); };
    if (window && window->count() > 0 && std::ranges::count(models_, entry.floats.model) > 0 &&
        !is_given(entry.floats) && std::ranges::none_of(entry.parts, is_given))
      ids.push_back(entry.floats);
  }
  return ids;
}

}  // namespace pt2kit
