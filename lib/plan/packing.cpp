#include "lib/plan/packing.h"

#include "formats/support/text.h"
#include "lib/edit/target_rules.h"
#include "lib/match/name_matcher.h"
#include "lib/open/open_target.h"
#include "lib/plan/judge.h"

namespace pt2kit {
namespace {

/// A checkpoint lacks an archive's constants as a matter of course.
void drop_constants(const Archive& archive, std::vector<TensorPair>& pairs) {
  std::set<std::pair<std::string_view, std::string_view>> constants;
  for (const Model& model : archive.models) {
    for (const Weight& weight : model.weights) {
      if (weight.in_constants()) constants.emplace(model.name, weight.name);
    }
  }
  std::erase_if(pairs, [&](const TensorPair& pair) {
    return pair.new_side == nullptr && constants.contains({pair.old_side->model, pair.old_side->bare_name()});
  });
}

/// Whether a delta can carry a pair, or has no need to. Adds a fault if neither.
bool is_carried(const TensorPair& pair, Faults& faults, std::vector<std::string>& warnings) {
  if (pair.old_side == nullptr || pair.new_side == nullptr) {
    faults.add("{}: it was {}", pair.name, pair.old_side == nullptr ? "added" : "removed");
    faults.advise("--only and --exclude choose the tensors, and --rename changes the new side's names.");
    return false;
  }
  const std::string& reason = pair.old_side->unreadable.empty() ? pair.new_side->unreadable : pair.old_side->unreadable;
  if (reason.empty()) return true;
  if (pair.old_side->unreadable != pair.new_side->unreadable) faults.add("{}: on one side it is {}", pair.name, reason);
  if (reason != kNoValues) warnings.push_back(fmt::format("{} is left out: it is {}", pair.name, reason));
  return false;
}

/// Converts both sides as `apply-delta` would for the weights of `model`.
void add_for_archive(const Archive& model, const std::string& model_name, const std::vector<TensorPair>& pairs,
                     const Source& before, const Source& after, Packing& packing, Faults& faults) {
  const NameRules no_rules;
  std::vector<std::string> names;
  for (const TensorPair& pair : pairs) names.push_back(pair.name);
  const std::vector<NameMatch> matches =
      NameMatcher(model, model.select_models(model_name), no_rules).match(names, faults, packing.warnings);
  const TargetRules old_rules = TargetRules(model).for_source(before.set);
  const TargetRules new_rules = old_rules.for_source(after.set);
  for (size_t i = 0; i < pairs.size(); ++i) {
    const auto& id = matches[i].id;
    try {
      if (!id) refuse("{} has no such tensor; --exclude leaves it out", model.name);
      const Weight& weight = model.at(*id);
      const bool is_shared_name = model.models.size() > 1 && pairs[i].name.ends_with(":" + weight.name);
      packing.add(is_shared_name ? pairs[i].name : weight.name,
                  old_rules.reader_for(*id, pairs[i].old_side->name, *pairs[i].old_side, weight.meta.layout.shape),
                  new_rules.reader_for(*id, pairs[i].new_side->name, *pairs[i].new_side, weight.meta.layout.shape));
    } catch (const Error& error) {
      faults.add_error(pairs[i].name, error);
    }
  }
}

void add_for_checkpoint(const std::vector<TensorPair>& pairs, Packing& packing, Faults& faults) {
  for (const TensorPair& pair : pairs) {
    const Tensor& old_values = pair.old_side->tensor;
    const Tensor& new_values = pair.new_side->tensor;

    try {
      if (old_values.shape != new_values.shape)
        refuse("its shape changed from {} to {}", shape_text(old_values.shape), shape_text(new_values.shape));
      check_cast(new_values.dtype, old_values.dtype,
                 pair.new_side->scale.empty() ? pair.old_side->scale : pair.new_side->scale);
      packing.add(pair.name, {old_values, old_values.dtype}, {new_values, old_values.dtype});
    } catch (const Error& error) {
      faults.add_error(pair.name, error);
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
    const auto& [before, after, before_tally, after_tally] = packing.subjects[i];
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
  }
  faults.refuse_if_any("cannot make the delta");
}

}  // namespace

void Packing::add(const std::string& name, ValueReader before, ValueReader after) {
  if (!before.source.pieces.empty()) {
    auto& aliases = by_old_values[before.source.alias_key()];
    const auto is_twin = [&](size_t other) {
      return tensors[other].dtype == before.dtype && subjects[other].after.source.is_alias_of(after.source);
    };
    if (const auto twin = std::ranges::find_if(aliases, is_twin); twin != aliases.end())
      return tensors[*twin].tied.push_back(name);
    aliases.push_back(subjects.size());
  }
  weight_bytes += bytes_of(element_count(before.shape()), before.dtype);
  tensors.push_back({name, before.dtype, before.shape()});
  subjects.push_back({std::move(before), std::move(after)});
}

Packing plan_packing(Operation& operation, const Source& before, const Source& after,
                     const std::vector<std::string>& graph_changes, const MakeDeltaOptions& options) {
  Packing packing{.old_ties_bind = before.archive && options.like.empty()};
  std::vector<TensorPair> pairs = pair_tensors(before.set, after.set, options.names, packing.warnings);
  if (before.archive && !after.archive) drop_constants(*before.archive, pairs);
  Faults faults;
  for (const std::string& line : graph_changes) faults.add("{}", line);
  std::erase_if(pairs, [&](const TensorPair& pair) { return !is_carried(pair, faults, packing.warnings); });
  if (!options.like.empty()) {
    add_for_archive(open_archive(operation, options.like), options.model, pairs, before, after, packing, faults);
  } else if (before.archive) {
    add_for_archive(*before.archive, options.model, pairs, before, after, packing, faults);
  } else {
    add_for_checkpoint(pairs, packing, faults);
  }
  if (faults.empty() && packing.tensors.empty()) faults.add("no tensor has values on both sides");
  faults.refuse_if_any(fmt::format("a delta cannot carry the change from {} to {}", before.set.name, after.set.name));
  return packing;
}

void judge(Packing& packing, bool saturate) {
  judge_casts(packing, saturate);
  if (packing.old_ties_bind) judge_ties(packing);
}

}  // namespace pt2kit
