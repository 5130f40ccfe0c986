#include "lib/plan/delta_plan.h"

#include <functional>

#include "formats/support/text.h"
#include "lib/edit/lora_edit.h"
#include "lib/edit/packed_edit.h"
#include "lib/edit/replace_edit.h"
#include "lib/edit/scatter_edit.h"
#include "lib/edit/target_rules.h"
#include "lib/match/name_matcher.h"
#include "lib/match/suggestions.h"
#include "lib/open/delta_file.h"

namespace pt2kit {
namespace {

/// What a delta says of one name, before we know which weight that is.
struct Proposal {
  std::string name;
  std::string_view form;
  DType dtype = DType::uint8;
  Shape shape;
  uint64_t elements = 0;
  std::function<std::shared_ptr<const Edit>(Target)> make_edit;
  bool optional = false;  // No fault if nothing has this name.
};

class DeltaPlanner {
 public:
  DeltaPlanner(const Archive& archive, const std::vector<size_t>& models, const DeltaOptions& options,
               ChangeReport& report)
      : archive_(archive),
        models_(models),
        options_(options),
        report_(report),
        matcher_(archive, models, options.names),
        rules_(archive),
        is_compiled_(archive.has_compiled_code(models)) {}

  void add(const DeltaFile& delta, size_t step) {
    report_.warnings.insert(report_.warnings.end(), delta.set.warnings.begin(), delta.set.warnings.end());
    const TargetRules rules = rules_.for_source(delta.set);
    std::vector<Proposal> proposals;
    for (const DeltaItem& item : items_of(delta.set, exact_names(delta.set)))
      proposals.push_back(propose_plain(item, rules));
    if (delta.packed) {
      for (const PackedTensor& tensor : delta.packed->tensors) {
        Proposal proposal = propose_packed(delta.packed, tensor, rules);
        proposals.push_back(proposal);
        proposal.optional = true;
        for (const std::string& name : tensor.tied) proposals.emplace_back(proposal).name = name;
      }
    }
    if (delta.lora) {
      for (const LoraPair& pair : delta.lora->pairs)
        proposals.push_back(propose_lora(pair, delta.lora->fan_in_fan_out, rules));
    }
    std::vector<std::string> names;
    for (const Proposal& proposal : proposals) names.push_back(proposal.name);
    const std::vector<NameMatch> matches = matcher_.match(names, faults_, report_.notes);
    std::map<Target, const Proposal*> matched;
    std::vector<NameAndShape> unknown;
    for (size_t i = 0; i < matches.size(); ++i) {
      if (const auto& target = matches[i].target) {
        matched.emplace(*target, &proposals[i]);
      } else if (!matches[i].skipped && !proposals[i].optional) {
        note_unknown(proposals[i], delta.set.name);
        unknown.push_back({matches[i].name, proposals[i].shape});
      }
    }
    add_ties(matched);
    for (const auto& [target, proposal] : matched) add_change(target, *proposal, step, delta.set.name);
    if (matched.empty() && faults_.empty())
      faults_.add("no name in {} matches a tensor of the archive", delta.set.name);
    if (!faults_.empty()) suggest(std::move(unknown), matched);
  }

  ChangeSet finish() {
    matcher_.warn_of_idle_rules(report_.warnings);
    faults_.refuse_if_any(fmt::format("cannot apply to {}", archive_.name()));
    return std::move(changes_);
  }

 private:
  std::unordered_set<std::string> exact_names(const TensorSet& set) const {
    std::vector<std::string> names;
    for (const NamedTensor& item : set.tensors) {
      if (matches_any({"rows", "indices", "values"}, std::string(leaf_name(item.name)))) names.push_back(item.name);
    }
    Faults ignored;
    std::vector<std::string> no_notes;
    const std::vector<NameMatch> matches = matcher_.match(names, ignored, no_notes);
    std::unordered_set<std::string> exact;
    for (size_t i = 0; i < names.size(); ++i) {
      if (matches[i].target) exact.insert(names[i]);
    }
    return exact;
  }

  const TensorMeta& meta_of(Target target) const { return weight_at(archive_, target).meta; }

  Proposal propose_plain(const DeltaItem& item, const TargetRules& rules) const {
    const Tensor& values = item.values->tensor;
    const auto make = [this, item, &rules](Target target) -> std::shared_ptr<const Edit> {
      const Shape& shape = meta_of(target).layout.shape;
      if (item.ids == nullptr)
        return std::make_shared<ReplaceEdit>(rules.reader_for_change(target, item.name, *item.values, shape));
      const Tensor& ids = item.ids->tensor;
      if (!item.ids->unreadable.empty() || ids.shape.size() != 1 ||
          (ids.dtype != DType::int32 && ids.dtype != DType::int64)) {
        refuse("{} must be a vector of int32 or int64, not {} {}", item.ids->name, name_of(ids.dtype),
               shape_text(ids.shape));
      }
      const bool by_rows = item.form == "rows";
      if (by_rows && shape.empty()) refuse("it is a scalar, which has no rows");
      Shape expected = by_rows ? shape : Shape(1);
      expected[0] = ids.count();
      ValueReader reader = rules.reader_for_change(target, item.name, *item.values, expected);
      return std::make_shared<ScatterEdit>(ids, by_rows ? shape[0] : element_count(shape),
                                           by_rows ? row_length_of(shape) : 1, std::move(reader));
    };
    return {item.name, item.form,           values.dtype, values.shape, static_cast<uint64_t>(values.count()),
            make,      item.values->implied};
  }

  Proposal propose_packed(const std::shared_ptr<const PackedDelta>& delta, const PackedTensor& tensor,
                          const TargetRules& rules) {
    uint64_t changed = 0;
    for (const PackedChunk& chunk : tensor.chunks) changed += chunk.changed;
    const auto make = [this, delta, &tensor, &rules, changed](Target target) {
      const TensorMeta& meta = meta_of(target);
      if (changed > 0) rules.check_changeable(target);
      if (meta.dtype != tensor.dtype || meta.layout.shape != tensor.shape) {
        faults_.advise("'pt2 make-delta --like ARCHIVE' makes a delta in an archive's dtypes.");
        fail_wrong_base("it is {} {}, but the delta was made for {} {}", meta.dtype_name(),
                        shape_text(meta.layout.shape), name_of(tensor.dtype), shape_text(tensor.shape));
      }
      return std::make_shared<PackedEdit>(delta, tensor);
    };
    // A tensor that it leaves alone may be one that the deployment does not have, such as an inlined scalar.
    return {tensor.name, "packed", tensor.dtype, tensor.shape, changed, make, changed == 0};
  }

  Proposal propose_lora(const LoraPair& pair, bool fan_in_fan_out, const TargetRules& rules) const {
    const auto make = [this, &pair, fan_in_fan_out, &rules](Target target) {
      rules.check_changeable(target);
      rules.check_unscaled(target, DType::float32, {});
      return std::make_shared<LoraEdit>(pair, fan_in_fan_out, meta_of(target).dtype, meta_of(target).layout.shape);
    };
    Shape shape = pair.a.shape;
    shape[0] = pair.b.shape[0];
    return {pair.name, "lora", DType::float32, shape, static_cast<uint64_t>(element_count(shape)), make};
  }

  void note_unknown(const Proposal& proposal, const std::string& file) {
    report_.unused.push_back(proposal.name);
    if (options_.ignore_unknown && !is_compiled_) return;
    faults_.add("{}: {} has it, and the archive has no such tensor", proposal.name, file);
    if (matches_any({"rows", "indices", "values"}, std::string(leaf_name(proposal.name)))) {
      faults_.advise("NAME.values goes with NAME.rows or NAME.indices, and the delta lacks one of a pair.");
    }
    faults_.advise(is_compiled_ ? std::string(kInlinedAdvice)
                                : "--ignore-unknown skips names that the archive lacks, and --rename changes them.");
  }

  bool are_one_tensor(Target a, Target b) const {
    const auto& homes = weight_at(archive_, a).homes;
    const auto& others = weight_at(archive_, b).homes;
    return !homes.empty() && !others.empty() && archive_.values_of(homes[0]).is_alias_of(archive_.values_of(others[0]));
  }

  /// Passes values along --tie, as far as a chain of them reaches, to names that the delta lacks.
  void add_ties(std::map<Target, const Proposal*>& matched) const {
    std::multimap<Target, Target> ties;
    for (const auto& [name, other] : options_.names.ties) {
      ties.emplace(matcher_.require(name), matcher_.require(other));
      ties.emplace(matcher_.require(other), matcher_.require(name));
    }
    std::map<Target, Target> givers;
    std::vector<Target> open;
    for (const auto& [target, other] : ties) {
      if (matched.contains(target) && givers.emplace(target, target).second) open.push_back(target);
    }
    for (size_t i = 0; i < open.size(); ++i) {
      const Target giver = givers.at(open[i]);
      for (auto [tie, end] = ties.equal_range(open[i]); tie != end; ++tie) {
        if (!givers.emplace(tie->second, giver).second) continue;
        open.push_back(tie->second);
        if (!are_one_tensor(tie->second, giver)) matched.emplace(tie->second, matched.at(giver));
      }
    }
  }

  void add_change(Target target, const Proposal& proposal, size_t step, const std::string& file) {
    const Weight& weight = weight_at(archive_, target);
    if (proposal.form == "packed" && proposal.optional && weight.homes.empty()) return;
    try {
      auto edit = proposal.make_edit(target);
      if (weight.is_missing())
        refuse("it is a placeholder, so it has no values to change; fill it with 'pt2 materialize --weights'");
      for (const Home& home : weight.homes) {
        if (home.dtype == weight.meta.dtype) continue;
        refuse("its xl weight is kept as {} for a graph that takes {}; run 'pt2 materialize' first",
               name_of(home.dtype), name_of(weight.meta.dtype));
      }
      changes_.add(archive_, target, step, std::move(edit),
                   {"", "", file, proposal.name, std::string(proposal.form), std::string(name_of(proposal.dtype)), "",
                    proposal.elements});
    } catch (const Error& error) {
      faults_.add_error(label_of(archive_, target), error, file);
    }
  }

  void suggest(std::vector<NameAndShape> unknown, const std::map<Target, const Proposal*>& matched) {
    std::vector<NameAndShape> wanted;
    for (const Target target : targets_of(archive_, models_)) {
      if (!matched.contains(target)) wanted.push_back({weight_at(archive_, target).name, meta_of(target).layout.shape});
    }
    const RenameSuggestion suggestion = suggest_renames(std::move(unknown), std::move(wanted));
    advise_flags(suggestion.flags, faults_);
  }

  const Archive& archive_;
  const std::vector<size_t>& models_;
  const DeltaOptions& options_;
  ChangeReport& report_;
  NameMatcher matcher_;
  TargetRules rules_;
  bool is_compiled_;
  Faults faults_;
  ChangeSet changes_;
};

void follow_lineage(const DeltaFile& delta, std::optional<std::string>& version, ChangeReport& report) {
  const auto base = delta.note(kBaseVersionKey);
  const auto next = delta.note(kVersionKey);
  // A packed delta knows its own result by hash, and changes nothing there.
  const bool is_harmless_replay = delta.packed && next && next == version;
  if (base && version && base != version && !is_harmless_replay) {
    fail_wrong_base("{} is for version {}, but the weights are at version {}: {}", delta.set.name, printable(*base),
                    printable(*version),
                    next == version ? "it was applied before" : "a step was skipped, or is being replayed");
  }
  if (base && !version)
    report.warnings.push_back(
        fmt::format("{} is for version {}, and no version is recorded to check that against", delta.set.name, *base));
  if (!next && version)
    report.warnings.push_back(fmt::format("{} names no version, so the weights change and are still called version {}",
                                          delta.set.name, *version));
  if (!next || next == version) return;
  report.notes.push_back(fmt::format("the version is now {}", *next));
  version = next;
}

}  // namespace

ChangeSet plan_deltas(const Archive& archive, const std::vector<size_t>& models, const DeltaPaths& deltas,
                      const DeltaOptions& options, CrcAudit* audit, std::optional<std::string>& version,
                      ChangeReport& report) {
  if (deltas.empty()) fail_usage("no delta was given");
  DeltaPlanner planner(archive, models, options, report);
  for (size_t step = 0; step < deltas.size(); ++step) {
    const DeltaFile delta = open_delta(deltas[step], options.names, audit);
    if (!options.names.map.empty() && (delta.packed || delta.lora))
      report.warnings.push_back(fmt::format(
          "--map does not apply to {}, which holds no plain tensors to map; --rename does", deltas[step].string()));
    follow_lineage(delta, version, report);
    planner.add(delta, step);
  }
  return planner.finish();
}

}  // namespace pt2kit
