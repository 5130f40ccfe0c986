#include "lib/plan/change_set.h"

#include "formats/support/fail.h"
#include "formats/support/text.h"
#include "lib/plan/side_effects.h"

namespace pt2kit {
namespace {

using WeightsByStorage = std::multimap<size_t, Target>;

std::string storage_mates(const Archive& archive, const WeightsByStorage& changed, Target target) {
  constexpr size_t kMostNames = 4;
  std::vector<std::string> names;
  for (auto [other, end] = changed.equal_range(weight_at(archive, target).homes[0].storage); other != end; ++other) {
    if (names.size() == kMostNames) return join(names, ", ") + " and others";
    if (other->second != target) names.push_back(label_of(archive, other->second));
  }
  return names.empty() ? "its own elements" : join(names, ", ");
}

void judge_conflicts(const Archive& archive, const std::vector<Change>& changes, Faults& faults) {
  WeightsByStorage changed;
  for (const Change& change : changes) {
    const std::vector<Home>& homes = weight_at(archive, change.target).homes;
    if (!homes.empty()) changed.emplace(homes[0].storage, change.target);
  }
  for (const Change& change : changes) {
    if (change.outcome->tally().conflicts == 0) continue;
    faults.add("{}: it is tied to or shares storage with {}, and they are given different values for the same element",
               label_of(archive, change.target), storage_mates(archive, changed, change.target));
    faults.advise("--exclude NAME leaves one of them out.");
  }
}

void judge_values(const Archive& archive, const Change& change, ValuePolicy policy, Faults& faults,
                  ChangeReport& report) {
  const EditTally& tally = change.outcome->tally();
  const TensorChange& what = change.description;
  const std::string label = label_of(archive, change.target);
  const DType to = weight_at(archive, change.target).meta.dtype;
  judge_cast(label, tally, what.source, find_dtype(&DTypeInfo::name, what.from).value_or(to), to, policy.saturate,
             faults);
  if (tally.cast.nan > 0 && policy.refuse_nan) {
    faults.add("{}: {} would bring in {}", label, what.source, counted(tally.cast.nan, "NaN"));
    faults.advise("--allow-nan lets NaNs in.");
  } else if (tally.cast.nan > 0) {
    report.warnings.push_back(fmt::format("{}: {} brings in {}", label, what.source, counted(tally.cast.nan, "NaN")));
  }
}

/// A packed delta fits its base or its result, and nothing between them.
void judge_bases(const Archive& archive, const std::vector<Change>& changes, Faults& faults, ChangeReport& report) {
  std::map<size_t, EditTally> steps;
  for (const Change& change : changes) steps[change.step].merge(change.outcome->tally());
  for (const Change& change : changes) {
    const EditTally& tally = change.outcome->tally();
    EditTally& step = steps[change.step];
    if (tally.foreign_chunks > 0 || (tally.result_chunks > 0 && step.base_chunks > 0)) {
      faults.add_error(label_of(archive, change.target),
                       {ErrorKind::wrong_base,
                        fmt::format("its values are not the base that {} was made from", change.description.source)});
      faults.advise(
          "A packed delta applies only to the weights that make-delta was given as OLD; 'pt2 diff' shows how these "
          "differ.");
    } else if (step.result_chunks > 0 && step.base_chunks == 0) {
      report.notes.push_back(
          fmt::format("{} changes nothing: the weights equal its result, so it was applied before, or made with OLD "
                      "and NEW swapped",
                      change.description.source));
      step.result_chunks = 0;
    }
  }
}

}  // namespace

void judge_cast(const std::string& label, const EditTally& tally, std::string_view source, DType from, DType to,
                bool saturate, Faults& faults) {
  const auto values = [&](uint64_t count) {
    return fmt::format("{} in {}", counted(count, fmt::format("{} value", name_of(from))), source);
  };
  if (tally.cast.overflow > 0 && !saturate) {
    faults.add("{}: {} would overflow {}", label, values(tally.cast.overflow), name_of(to));
    faults.advise("--saturate clamps them to the largest finite value.");
  }
  if (tally.cast.inexact > 0)
    faults.add("{}: {} cannot be held exactly in {}", label, values(tally.cast.inexact), name_of(to));
  if (tally.unquantizable > 0)
    faults.add("{}: {} in {} cannot be quantized: a value or the range is not finite", label,
               counted(tally.unquantizable, "row"), source);
}

std::string label_of(const Archive& archive, Target target) {
  const std::string& name = weight_at(archive, target).name;
  return archive.models.size() > 1 ? archive.models[target.model].name + ":" + name : name;
}

std::vector<Target> targets_of(const Archive& archive, const std::vector<size_t>& models) {
  std::vector<Target> targets;
  for (const size_t model : models) {
    for (size_t i = 0; i < archive.models[model].weights.size(); ++i) {
      if (archive.models[model].weights[i].is_tensor) targets.push_back({model, i});
    }
  }
  return targets;
}

void ChangeSet::add(const Archive& archive, Target target, size_t step, std::shared_ptr<const Edit> edit,
                    TensorChange description) {
  const Weight& weight = weight_at(archive, target);
  description.model = archive.models[target.model].name;
  description.name = weight.name;
  description.to = name_of(weight.meta.dtype);
  changes_.push_back({target, step, std::move(edit), std::move(description)});
}

std::map<size_t, std::vector<ViewEdit>> ChangeSet::edits_by_storage(const Archive& archive) const {
  std::map<size_t, std::vector<ViewEdit>> edits;
  for (const Change& change : changes_) {
    const std::vector<Home>& homes = weight_at(archive, change.target).homes;
    for (const Home& home : homes) {
      edits[home.storage].push_back(
          {home.dtype, home.layout, change.step, change.edit, change.outcome.get(), &home == homes.data()});
    }
  }
  return edits;
}

void ChangeSet::conclude(const Archive& archive, const std::vector<size_t>& models, ValuePolicy policy,
                         ChangeReport& report) const {
  Faults faults;
  std::set<Target> changed;

  judge_bases(archive, changes_, faults, report);
  judge_conflicts(archive, changes_, faults);
  for (const Change& change : changes_) {
    judge_values(archive, change, policy, faults, report);
    const EditTally& tally = change.outcome->tally();
    if (change.description.form == "packed" && tally.base_chunks == 0) continue;  // It only checked the values.
    TensorChange& entry = report.changes.emplace_back(change.description);
    entry.max_error = tally.cast.max_error;
    entry.flushed_to_zero = tally.cast.flushed;
    entry.saturated = tally.cast.overflow;
    entry.nan = tally.cast.nan;
    entry.erased = tally.erased;
    changed.insert(change.target);
  }
  faults.refuse_if_any(fmt::format("refusing these values for {}", archive.name()));
  note_side_effects(archive, models, changed, report);
}

}  // namespace pt2kit
