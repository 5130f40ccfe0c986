#include "lib/plan/packing.h"

#include <map>
#include <optional>
#include "formats/support/text.h"
#include "lib/edit/target_rules.h"
#include "lib/match/folding.h"
#include "lib/match/name_matcher.h"
#include "lib/match/tensor_map.h"
#include "lib/open/open_target.h"
#include "lib/plan/judge.h"
#include "lib/plan/quantized_packing.h"
#include "lib/plan/quantizer.h"

namespace pt2kit {
namespace {

/// A checkpoint lacks an archive's constants as a matter of course, and may lack the counters that it never reads.
void drop_constants(const Archive& archive, std::vector<TensorPair>& pairs) {
  const LogicalWeights logical(archive);
  std::set<std::pair<std::string_view, std::string_view>> constants;
  for (const WeightId id : archive.tensor_ids(archive.select_models({}))) {
    if (archive.at(id).in_constants() || logical.is_idle_counter(id))
      constants.emplace(archive.models[id.model].name, archive.at(id).name);
  }
  std::erase_if(pairs, [&](const TensorPair& pair) {
    return pair.new_side == nullptr && constants.contains({pair.old_side->model, pair.old_side->bare_name()});
  });
}

/// Whether a delta can carry a pair, or has no need to. Adds a fault if neither.
bool is_carried(const TensorPair& pair, Faults& faults) {
  if (pair.old_side == nullptr || pair.new_side == nullptr) {
    faults.add("{}: it was {}", pair.name, pair.old_side == nullptr ? "added" : "removed");
    faults.advise("--only and --exclude choose the tensors, and --rename changes the new side's names.");
    return false;
  }
  const std::string& reason = pair.old_side->unreadable.empty() ? pair.new_side->unreadable : pair.old_side->unreadable;
  if (reason.empty()) return true;
  if (pair.old_side->unreadable != pair.new_side->unreadable) {
    faults.add("{}: on one side it is {}", pair.name, reason);
  } else if (reason != kNoValues && !same_raw_bytes(pair.old_side->raw, pair.new_side->raw)) {
    faults.add("{}: it is {}, and {}", pair.name, reason,
               pair.old_side->raw.empty() ? "may have changed" : "its bytes changed");
  }
  return false;
}

/// The tensors of one side that the delta carries.
std::vector<const NamedTensor*> carried(const std::vector<TensorPair>& pairs, const NamedTensor* TensorPair::* side) {
  std::vector<const NamedTensor*> tensors;
  for (const TensorPair& pair : pairs) tensors.push_back(pair.*side);
  return tensors;
}

/// Whether both list the same names and shapes, as two checkpoints of one trainer do.
bool are_saved_alike(const TensorSet& a, const TensorSet& b) {
  const auto shapes = [](const TensorSet& set) {
    std::map<std::string_view, const Shape&> by_name;
    for (const NamedTensor& item : set.tensors) by_name.emplace(item.name, item.tensor.shape);
    return by_name;
  };
  return shapes(a) == shapes(b);
}

/// Otherwise the old side has the archive's names already.
bool renames_both_sides(const Source& before, const Source& after, const MakeDeltaOptions& options) {
  return !options.like.empty() && !before.archive && are_saved_alike(before.set, after.set);
}

/// `--map` applies to the new side. Under `--like` it also applies to an old side that is saved in the same way.
void map_sides(Operation& operation, Source& before, Source& after, const Target* like,
               const MakeDeltaOptions& options) {
  const bool maps_both = !options.names.map.empty() && renames_both_sides(before, after, options);
  if (like != nullptr || before.archive) {
    const bool takes_codes =
        like == nullptr || std::ranges::any_of(like->tensor_ids(like->select_models(options.model)),
                                               [&](WeightId id) { return could_be_codes(like->at(id).meta.dtype); });
    fold_sides(before.set, after.set, takes_codes ? SharedParts::kept : SharedParts::folded, options.names,
               operation.inputs());
  }
  if (maps_both) before.set = mapped(std::move(before.set), options.names.map, operation.inputs());
  after.set = mapped(std::move(after.set), options.names.map, operation.inputs());
}

/// Gives the pairs the archive's names, and drops those that are not selected.
void rename_for(const Target& like, const MakeDeltaOptions& options, std::vector<TensorPair>& pairs, Faults& faults,
                std::vector<std::string>& warnings) {
  std::vector<std::string> names;
  for (const TensorPair& pair : pairs) names.push_back(pair.name);
  const QuantizedIndex quantized(like);
  const NameMatcher matcher(quantized, like.select_models(options.model), options.names);
  const std::vector<NameMatch> matches = matcher.match(names, faults, warnings);
  matcher.warn_of_idle_rules(warnings);
  std::vector<TensorPair> kept;
  for (size_t i = 0; i < pairs.size(); ++i) {
    if (const auto& id = matches[i].id) {
      const std::string& name = quantized.target().at(*id).name;
      pairs[i].name = matcher.is_ambiguous(name) ? quantized.target().label_of(*id) : name;
    }
    if (!matches[i].skipped) kept.push_back(std::move(pairs[i]));
  }
  pairs = std::move(kept);
}

/// Drops the pairs that the checkpoint lacks, where they only repeat one that it has. It stores a tie once.
template <typename Lacks>
void drop_repeated_pairs(std::vector<TensorPair>& pairs, const Lacks& lacks) {
  const auto is_readable = [](const NamedTensor* side) { return side != nullptr && side->unreadable.empty(); };
  if (std::ranges::none_of(pairs, lacks)) return;
  std::multimap<std::string, TensorPair> kept;
  for (const TensorPair& pair : pairs) {
    if (!lacks(pair) && is_readable(pair.old_side) && is_readable(pair.new_side))
      kept.emplace(pair.new_side->tensor.opening(), pair);
  }
  std::erase_if(pairs, [&](const TensorPair& pair) {
    if (!lacks(pair) || !is_readable(pair.new_side)) return false;
    const auto [first, end] = kept.equal_range(pair.new_side->tensor.opening());
    return std::any_of(first, end, [&](const auto& other) {
      return pair.new_side->tensor.has_values_of(other.second.new_side->tensor);
    });
  });
}

void drop_repeats_for(const Target& like, std::vector<TensorPair>& pairs) {
  const NameRules no_rules;
  std::vector<std::string> names;
  for (const TensorPair& pair : pairs) names.push_back(pair.name);
  const std::vector<NameMatch> matches = NameMatcher(QuantizedIndex(like), {0}, no_rules).match_quietly(names);
  std::set<std::string> lacking;
  for (size_t i = 0; i < names.size(); ++i) {
    if (!matches[i].id) lacking.insert(names[i]);
  }
  drop_repeated_pairs(pairs, [&](const TensorPair& pair) { return lacking.contains(pair.name); });
}

/// A checkpoint stores a tie once, and the target may have quantized its other name.
void add_quantized_copies(const LogicalWeights& logical, const std::vector<TensorPair>& pairs,
                          const std::vector<NameMatch>& matches, QuantizedPacker& packer, Packing& packing,
                          Faults& faults) {
  const std::set<WeightId> given = matched_ids(matches);
  for (size_t i = 0; i < pairs.size(); ++i) {
    const auto& id = matches[i].id;
    if (!id) continue;
    for (const QuantizedIndex::Entry* copy : logical.quantized().copies_of(*id)) {
      if (packer.has(*copy) || given.contains(copy->parts[0])) continue;
      packing.warnings.push_back(
          fmt::format("{} is a quantized copy of {}, and is taken as tied to it", copy->weight->name, pairs[i].name));
      try {
        packer.add(*copy, pairs[i]);
      } catch (const Error& error) {
        faults.add_error(copy->weight->name, error);
      }
    }
  }
}

/// Converts both sides as `apply-delta` would for the weights of `model`.
void add_for_target(const Target& model, const MakeDeltaOptions& options, const std::vector<TensorPair>& pairs,
                    const Source& before, const Source& after, Packing& packing, Faults& faults) {
  const bool is_old_side = options.like.empty();
  const NameRules no_rules;
  std::vector<std::string> names;
  for (const TensorPair& pair : pairs) names.push_back(pair.name);
  const LogicalWeights logical(model);
  const std::vector<NameMatch> matches = NameMatcher(logical.quantized(), model.select_models(options.model), no_rules)
                                             .match(names, faults, packing.warnings);
  const ScaleFinder old_scales(before.set, carried(pairs, &TensorPair::old_side));
  const ScaleFinder new_scales(after.set, carried(pairs, &TensorPair::new_side));
  const TargetRules old_rules(logical, is_old_side ? nullptr : &old_scales);
  const TargetRules new_rules(logical, &new_scales);
  const std::set<WeightId> given = matched_ids(matches);
  QuantizedPacker packer(packing, old_rules, new_rules, options.recipe);
  for (size_t i = 0; i < pairs.size(); ++i) {
    const auto& id = matches[i].id;
    try {
      if (!id) refuse("{} has no such tensor; --exclude leaves it out", model.name);
      const auto takers = quantized_takers(logical, *id, Form::whole, pairs[i].new_side->tensor.dtype, given);
      for (const QuantizedIndex::Entry* entry : takers) packer.add(*entry, pairs[i]);
      if (!takers.empty()) continue;
      const Weight& weight = model.at(*id);
      const bool is_shared_name = model.models.size() > 1 && pairs[i].name.ends_with(":" + weight.name);
      packing.add(is_shared_name ? pairs[i].name : weight.name,
                  {.before = old_rules.reader_for(*id, *pairs[i].old_side, weight.meta.layout.shape),
                   .after = new_rules.reader_for(*id, *pairs[i].new_side, weight.meta.layout.shape),
                   .is_cache = logical.is_cache(*id)});
    } catch (const Error& error) {
      faults.add_error(pairs[i].name, error);
    }
  }
  add_quantized_copies(logical, pairs, matches, packer, packing, faults);
  packer.finish();
}

void add_for_checkpoint(const std::vector<TensorPair>& pairs, const Source& before, const Source& after,
                        Packing& packing, Faults& faults) {
  const ScaleFinder old_scales(before.set);
  const ScaleFinder new_scales(after.set);
  for (const TensorPair& pair : pairs) {
    const Tensor& old_values = pair.old_side->tensor;
    const Tensor& new_values = pair.new_side->tensor;

    try {
      if (old_values.shape != new_values.shape)
        refuse("its shape changed from {} to {}", shape_text(old_values.shape), shape_text(new_values.shape));
      const bool needs_scale = cast_needs_scale(new_values.dtype, old_values.dtype);
      check_cast(new_values.dtype, old_values.dtype, needs_scale ? new_scales.scale_of(*pair.new_side) : "");
      check_cast(new_values.dtype, old_values.dtype, needs_scale ? old_scales.scale_of(*pair.old_side) : "");
      packing.add(pair.name, {{old_values, old_values.dtype}, {new_values, old_values.dtype}});
    } catch (const Error& error) {
      faults.add_error(pair.name, error);
      if (is_narrow(old_values.dtype))
        faults.advise("For a quantized OLD, --like OLD quantizes the new floats in the same way.");
    }
  }
}

/// Names that are one tensor in an archive cannot be given different results.
void judge_ties(const Packing& packing) {
  Faults faults;
  for (size_t index = 0; index < packing.tensors.size(); ++index) {
    const auto aliases = packing.by_old_values.find(packing.subjects[index].before.source.alias_key());
    if (aliases == packing.by_old_values.end()) continue;
    const PackedTensor& first = packing.tensors[aliases->second.front()];
    const PackedTensor& tensor = packing.tensors[index];
    if (!std::ranges::equal(first.chunks, tensor.chunks, {}, &PackedChunk::result_hash, &PackedChunk::result_hash))
      faults.add("{}: it is tied to {}, and the new side gives them different values", tensor.name, first.name);
  }
  faults.refuse_if_any("cannot make the delta");
}

void judge_casts(Packing& packing, bool saturate) {
  Faults faults;
  for (size_t i = 0; i < packing.subjects.size(); ++i) {
    const auto& [before, after, before_tally, after_tally, is_cache] = packing.subjects[i];
    const std::string& name = packing.tensors[i].name;
    judge_cast({.label = name,
                .source = "the old side",
                .from = before.source.dtype,
                .to = before.dtype,
                .tally = before_tally},
               saturate, faults);
    judge_cast(
        {.label = name, .source = "the new side", .from = after.source.dtype, .to = after.dtype, .tally = after_tally},
        saturate, faults);
    if (after_tally.cast.nan > before_tally.cast.nan)
      packing.warnings.push_back(fmt::format("{} gains NaNs, so applying the delta will need --allow-nan", name));
    if (after_tally.cast.infinite > before_tally.cast.infinite)
      packing.warnings.push_back(fmt::format("{} gains infinite values", name));
  }
  for (const auto& [before, after, from] : packing.quantized) {
    judge_quantization(before, before.weight->name, "the old side", faults);
    judge_quantization(after, after.weight->name, "the new side", faults);
  }
  faults.refuse_if_any("cannot make the delta");
}

}  // namespace

std::vector<PackedTensor> Packing::listed_tensors() const {
  std::vector<PackedTensor> listed;
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (!subjects[i].is_cache || std::ranges::any_of(tensors[i].chunks, &PackedChunk::changed))
      listed.push_back(tensors[i]);
  }
  return listed;
}

void Packing::add(const std::string& name, Subject subject) {
  if (!names.insert(name).second)
    refuse("{} is given both as it is stored and through floats; --exclude one of them", name);
  const ValueReader& before = subject.before;
  const ValueReader& after = subject.after;
  if (!before.source.pieces.empty()) {
    auto& aliases = by_old_values[before.source.alias_key()];
    const auto is_twin = [&](size_t other) {
      return tensors[other].dtype == before.dtype && subjects[other].after.source.is_alias_of(after.source);
    };
    if (const auto twin = std::ranges::find_if(aliases, is_twin); twin != aliases.end())
      return tensors[*twin].tied.push_back(name);
    aliases.push_back(subjects.size());
  }
  weight_bytes += bytes_of(before.source.count(), before.dtype);
  tensors.push_back({name, before.dtype, before.source.shape});
  subjects.push_back(std::move(subject));
}

Packing plan_packing(Operation& operation, Source& before, Source& after, const std::vector<std::string>& graph_changes,
                     const MakeDeltaOptions& options) {
  Packing packing{.old_ties_bind = before.archive && options.like.empty()};
  const std::optional<OpenTarget> opened =
      options.like.empty() ? std::nullopt : std::optional(open_model(operation, options.like));
  const Target* like = opened ? &opened->weights() : nullptr;
  map_sides(operation, before, after, like, options);
  const bool renames_both = like != nullptr && renames_both_sides(before, after, options);
  std::vector<TensorPair> pairs = pair_tensors(
      before.set, after.set, renames_both ? NameRules{.ties = options.names.ties} : options.names, packing.warnings);
  if (before.archive && !after.archive) drop_constants(*before.archive, pairs);
  std::erase_if(pairs, [](const TensorPair& pair) {
    return pair.old_side == nullptr ? pair.new_side->is_accessory
                                    : pair.new_side == nullptr && pair.old_side->is_accessory;
  });
  Faults faults;
  if (renames_both) rename_for(*like, options, pairs, faults, packing.warnings);
  if (!before.archive && (like == nullptr || like->is_checkpoint))
    drop_repeated_pairs(pairs, [](const TensorPair& pair) { return pair.old_side == nullptr; });
  if (like != nullptr && like->is_checkpoint) drop_repeats_for(*like, pairs);
  for (const std::string& line : graph_changes) faults.add("{}", line);
  std::erase_if(pairs, [&](const TensorPair& pair) { return !is_carried(pair, faults); });
  const Target* old_archive = before.archive ? &*before.archive : nullptr;
  if (const Target* model = like != nullptr ? like : old_archive) {
    add_for_target(*model, options, pairs, before, after, packing, faults);
  } else {
    add_for_checkpoint(pairs, before, after, packing, faults);
  }
  if (faults.empty() && packing.tensors.empty()) faults.add("no tensor has values on both sides");
  faults.refuse_if_any(fmt::format("a delta cannot carry the change from {} to {}", before.set.name, after.set.name));
  return packing;
}

void judge(Packing& packing, bool saturate) {
  judge_casts(packing, saturate);
  if (packing.old_ties_bind) judge_ties(packing);
}

std::vector<TensorChange> quantized_changes(const Packing& packing) {
  std::vector<TensorChange> changes;
  for (const auto& [before, after, from] : packing.quantized) {
    const QuantizedWeight& weight = *after.weight;
    changes.push_back(with_quantization({.model = weight.model,
                                         .form = name_of(Form::whole),
                                         .from = std::string(name_of(from)),
                                         .to = std::string(name_of(weight.parts[0].values.dtype))},
                                        after));
  }
  return changes;
}

}  // namespace pt2kit
