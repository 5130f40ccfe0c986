#include "lib/plan/reach.h"

#include <algorithm>
#include <map>
#include <set>
#include <tuple>
#include "formats/packed/chunk_codec.h"
#include "formats/support/text.h"
#include "lib/logical/weight_spans.h"
#include "lib/match/suggestions.h"

namespace pt2kit {
namespace {

/// Finds the untied copies of parameters: a tie that was filled or saved under each name apart shows only in its
/// values.
class Twins {
 public:
  Twins(const Target& target, const std::vector<WeightId>& candidates) : target_(target) {
    for (const WeightId id : candidates) unopened_[kind_of(id)].push_back(id);
  }

  std::optional<WeightId> twin_of(WeightId id) {
    const Kind kind = kind_of(id);
    const auto candidates = unopened_.find(kind);
    if (candidates == unopened_.end()) return std::nullopt;
    for (const WeightId other : std::exchange(candidates->second, {}))
      by_start_.emplace(std::pair(kind, hash_of(as_bytes(start_of(other)))), other);
    const std::string start = start_of(id);
    // Every fresh bias is zeros, and every fresh norm ones.
    const size_t width = size_of(std::get<DType>(kind));
    if (start.empty() || start.substr(width) == start.substr(0, start.size() - width)) return std::nullopt;
    for (auto [found, end] = by_start_.equal_range({kind, hash_of(as_bytes(start))}); found != end; ++found) {
      if (are_equal(id, found->second)) return found->second;
    }
    return std::nullopt;
  }

 private:
  using Kind = std::tuple<size_t, std::string_view, DType, Shape>;

  Kind kind_of(WeightId id) const {
    const Weight& weight = target_.at(id);
    return {id.model, leaf_name(weight.name), weight.homes[0].dtype, weight.meta.layout.shape};
  }

  Tensor values_of(WeightId id) const { return target_.values_of(target_.at(id).homes[0]); }

  std::string start_of(WeightId id) const {
    constexpr int64_t kElements = 1 << 14;  // More than a row, since the padding row of an embedding is zeros.
    const Tensor values = values_of(id);
    try {
      return values.read_string({0, std::min(values.count(), kElements)});
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::refused) throw;
      return {};  // A sharded table, whose first rows another rank holds.
    }
  }

  bool are_equal(WeightId a, WeightId b) const {
    try {
      return values_of(a).has_values_of(values_of(b));
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::refused) throw;
      return true;  // As far as this rank holds them.
    }
  }

  const Target& target_;
  std::map<Kind, std::vector<WeightId>> unopened_;
  std::multimap<std::pair<Kind, uint64_t>, WeightId> by_start_;
};

class ReachChecker {
 public:
  ReachChecker(Plan& plan, const LogicalWeights& logical, const std::vector<WeightId>& replaced, Faults& faults)
      : plan_(plan), logical_(logical), target_(logical.target()), faults_(faults), spans_(target_, replaced) {
    for (const Change& change : plan.changes) {
      if (change.elements > 0) renewed_.insert(change.id);
    }
  }

  void check_bystanders() {
    for (const WeightId id : target_.tensor_ids(plan_.bystanders)) {
      const auto other = spans_.overlapping(id);
      if (!other) continue;
      faults_.add("{}: it shares storage with {}, which would change too", target_.label_of(*other),
                  target_.label_of(id));
      faults_.advise("To change both, leave out --model and write the name as MODEL:NAME.");
    }
  }

  void check_unread(const std::vector<WeightId>& unread) {
    Twins twins(target_, kept_parameters());
    std::vector<std::string> idle;
    std::vector<std::string> flags;
    for (const WeightId id : unread) {
      const std::string label = target_.label_of(id);
      if (const auto copy = logical_.derived_copy_of(id); copy && is_kept(*copy)) {
        faults_.add("{}: the graph reads {} in its place, which would go stale", label, target_.label_of(*copy));
        faults_.advise(
            "Quantize or freeze the new weights again, and export them. --exclude NAME leaves one as it is.");
      } else if (const auto twin = target_.at(id).kind == WeightKind::parameter ? twins.twin_of(id) : std::nullopt) {
        faults_.add("{}: the graph never reads it, and reads its copy {}, which would go stale", label,
                    target_.label_of(*twin));
        flags.push_back("--tie " + shell_quoted(label + "=" + target_.label_of(*twin)));
      } else {
        idle.push_back(label);
      }
    }
    advise_flags(flags, faults_);
    if (!idle.empty())
      plan_.report.warnings.push_back(fmt::format(
          "the graph never reads {}, so the outputs will not follow that change", first_few(std::move(idle))));
  }

 private:
  bool is_kept(WeightId id) const { return !renewed_.contains(id) && !spans_.overlapping(id); }

  std::vector<WeightId> kept_parameters() const {
    std::vector<WeightId> ids = target_.tensor_ids(plan_.models);
    std::erase_if(ids, [&](WeightId id) {
      const Weight& weight = target_.at(id);
      return weight.kind != WeightKind::parameter || weight.homes.empty() || logical_.use_of(id) == Use::unread ||
             !is_kept(id);
    });
    return ids;
  }

  Plan& plan_;
  const LogicalWeights& logical_;
  const Target& target_;
  Faults& faults_;
  WeightSpans spans_;
  std::set<WeightId> renewed_;
};

/// An adapter changes one module, so it leaves such a copy as it should be. A packed delta was checked when it was
/// made.
void check_quantized_copies(const Plan& plan, const LogicalWeights& logical, Faults& faults) {
  if (logical.quantized().entries().empty()) return;
  const Target& target = logical.target();
  std::set<WeightId> renewed;
  std::set<WeightId> floats;
  for (const Change& change : plan.changes) {
    renewed.insert(change.id);
    if (change.elements > 0 && change.form != Form::lora && change.form != Form::packed && change.source != target.name)
      floats.insert(change.id);
  }
  std::vector<std::string> flags;
  for (const WeightId id : floats) {
    for (const QuantizedIndex::Entry* copy : logical.quantized().copies_of(id)) {
      if (!renewed.insert(copy->parts[0]).second) continue;
      faults.add("{}: {} is a quantized copy of it, which would go stale", target.label_of(id),
                 target.label_of(copy->floats));
      flags.push_back("--tie " + shell_quoted(target.label_of(id) + "=" + target.label_of(copy->floats)));
    }
  }
  advise_flags(flags, faults);
}

void warn_of_old_scales(Plan& plan, const LogicalWeights& logical) {
  if (logical.quantized().entries().empty()) return;
  std::map<WeightId, Form> forms;
  for (const Change& change : plan.changes) forms[change.id] = change.form;
  std::vector<std::string> names;
  for (const QuantizedIndex::Entry& entry : logical.quantized().entries()) {
    const auto codes = forms.find(entry.parts[0]);
    if (codes != forms.end() && codes->second != Form::packed &&
        entry.weight->part(QuantizedPart::Role::scales) != nullptr && !forms.contains(entry.parts[1]))
      names.push_back(entry.weight->name);
  }
  if (!names.empty())
    plan.report.warnings.push_back(
        fmt::format("the new codes of {} are taken under the old scales", first_few(std::move(names))));
}

/// PT2E folds a batch norm into the layer before it, and may leave no trace of that in the archive.
void check_no_norm_is_lost(const Plan& plan, Faults& faults) {
  const auto norm = std::ranges::find(plan.report.unused, "running_var", leaf_name);
  const auto layer = std::ranges::find_if(plan.changes, [](const Change& change) {
    return change.quantization && !change.quantization->recipe.empty() &&
           change.quantization->weight->scheme.starts_with("PT2E");
  });
  if (norm != plan.report.unused.end() && layer != plan.changes.end())
    faults.add(
        "{}: the target lacks this batch norm, so it may be folded into a quantized layer such as {}; quantize "
        "the new model afresh",
        *norm, layer->quantization->weight->name);
}

/// Drops the weights whose new values also go to one that is read, as --tie sends them.
void drop_followed(const Plan& plan, const LogicalWeights& logical, std::set<WeightId>& unread) {
  std::set<std::pair<std::string_view, std::string_view>> read;
  for (const Change& change : plan.changes) {
    if (logical.use_of(change.id) != Use::unread) read.emplace(change.source, change.source_name);
  }
  for (const Change& change : plan.changes) {
    if (read.contains({change.source, change.source_name})) unread.erase(change.id);
  }
}

}  // namespace

void check_reach(Plan& plan, const LogicalWeights& logical, const std::vector<WeightId>& replaced, Faults& faults) {
  check_quantized_copies(plan, logical, faults);
  check_no_norm_is_lost(plan, faults);
  warn_of_old_scales(plan, logical);
  std::set<WeightId> unread;
  for (const WeightId id : replaced) {
    if (logical.use_of(id) == Use::unread && !logical.is_idle_counter(id)) unread.insert(id);
  }
  if (!unread.empty()) drop_followed(plan, logical, unread);
  if (unread.empty() && plan.bystanders.empty()) return;
  ReachChecker checker(plan, logical, replaced, faults);
  checker.check_bystanders();
  if (!unread.empty()) checker.check_unread({unread.begin(), unread.end()});
}

}  // namespace pt2kit
