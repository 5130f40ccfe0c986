#include "lib/plan/delta_plan.h"

#include "formats/support/text.h"
#include "lib/match/suggestions.h"
#include "lib/match/tensor_map.h"
#include "lib/match/ties.h"
#include "lib/plan/lineage.h"
#include "lib/plan/proposals.h"

namespace pt2kit {
namespace {

/// One delta's proposals, sorted into those that found their weight and those that found none.
struct Assignment {
  std::map<WeightId, const Proposal*> matched;
  std::vector<NameAndShape> unknown;
};

class DeltaPlanner {
 public:
  DeltaPlanner(Plan& plan, const DeltaOptions& options)
      : plan_(plan),
        target_(plan.result()),
        options_(options),
        matcher_(target_, plan.models, options.names),
        ties_(matcher_, options.names),
        rules_(target_) {
    for (const Change& change : plan.changes) step_ = std::max(step_, change.step + 1);
  }

  void add(const DeltaFile& delta) {
    const std::string& file = delta.set.name;
    std::ranges::copy(delta.set.warnings, std::back_inserter(plan_.report.warnings));
    const std::vector<Proposal> proposals = proposals_of(delta, matcher_);
    Assignment assignment = assign(proposals, file);
    pass_along_ties(assignment);
    const TargetRules rules = rules_.for_source(delta.set);
    for (const auto& [id, proposal] : assignment.matched) add_change(id, *proposal, rules, file);
    if (assignment.matched.empty() && faults_.empty())
      faults_.add("no name in {} matches a tensor of the archive", file);
    if (!faults_.empty()) suggest_flags(std::move(assignment));
    ++step_;
  }

  void finish() {
    matcher_.warn_of_idle_rules(plan_.report.warnings);
    faults_.refuse_if_any(fmt::format("cannot apply to {}", target_.name));
  }

 private:
  Assignment assign(const std::vector<Proposal>& proposals, const std::string& file) {
    std::vector<std::string> names;
    for (const Proposal& proposal : proposals) names.push_back(proposal.name);
    const std::vector<NameMatch> matches = matcher_.match(names, faults_, plan_.report.notes);
    Assignment assignment;
    for (size_t i = 0; i < matches.size(); ++i) {
      if (const auto& id = matches[i].id) {
        assignment.matched.emplace(*id, &proposals[i]);
      } else if (!matches[i].skipped && !proposals[i].optional) {
        note_unknown(names[i], file);
        assignment.unknown.push_back({matches[i].name, proposals[i].shape});
      }
    }
    return assignment;
  }

  void note_unknown(const std::string& name, const std::string& file) {
    plan_.report.unused.push_back(name);
    const bool is_compiled = target_.has_compiled_code(plan_.models);
    if (options_.ignore_unknown && !is_compiled) return;
    faults_.add("{}: {} has it, and the archive has no such tensor", name, file);
    if (looks_like_half_of_pair(name))
      faults_.advise("NAME.values goes with NAME.rows or NAME.indices, and the delta lacks one of a pair.");
    faults_.advise(is_compiled ? std::string(kInlinedAdvice)
                               : "--ignore-unknown skips names that the archive lacks, and --rename changes them.");
  }

  bool share_elements(WeightId a, WeightId b) const {
    const auto& homes = target_.at(a).homes;
    const auto& others = target_.at(b).homes;
    return !homes.empty() && !others.empty() && target_.values_of(homes[0]).is_alias_of(target_.values_of(others[0]));
  }

  /// A tied name that the delta lacks takes the proposal of one that it has.
  void pass_along_ties(Assignment& assignment) const {
    std::map<WeightId, const Proposal*> passed;
    std::set<WeightId> done;
    for (const auto& [giver, proposal] : assignment.matched) {
      if (!ties_.is_tied(giver) || !done.insert(ties_.first_of(giver)).second) continue;
      for (const WeightId id : ties_.group_of(giver)) {
        if (!share_elements(id, giver)) passed.emplace(id, proposal);
      }
    }
    assignment.matched.merge(passed);
  }

  static void check_has_values(const Weight& weight) {
    if (weight.is_missing())
      refuse("it is a placeholder, so it has no values to change; fill it with 'pt2 materialize --weights'");
    for (const Home& home : weight.homes) {
      if (home.dtype == weight.meta.dtype) continue;
      refuse("its xl weight is kept as {} for a graph that takes {}; run 'pt2 materialize' first", name_of(home.dtype),
             name_of(weight.meta.dtype));
    }
  }

  void add_change(WeightId id, const Proposal& proposal, const TargetRules& rules, const std::string& file) {
    if (proposal.form == Form::packed && proposal.optional && target_.at(id).homes.empty()) return;
    try {
      auto edit = proposal.make_edit(rules, id);
      check_has_values(target_.at(id));
      plan_.changes.push_back({.id = id,
                               .step = step_,
                               .edit = std::move(edit),
                               .form = proposal.form,
                               .source = file,
                               .source_name = proposal.name,
                               .from = proposal.dtype,
                               .elements = proposal.elements});
    } catch (const Error& error) {
      faults_.add_error(target_.label_of(id), error, file);
      if (error.kind() == ErrorKind::wrong_base)
        faults_.advise("'pt2 make-delta --like ARCHIVE' makes a delta in an archive's dtypes.");
    }
  }

  void suggest_flags(Assignment assignment) {
    std::vector<NameAndShape> wanted;
    for (const WeightId id : target_.tensor_ids(plan_.models)) {
      if (!assignment.matched.contains(id)) wanted.push_back({target_.at(id).name, target_.at(id).meta.layout.shape});
    }
    advise_flags(suggest_renames(std::move(assignment.unknown), std::move(wanted)).flags, faults_);
  }

  Plan& plan_;
  const Target& target_;
  const DeltaOptions& options_;
  NameMatcher matcher_;
  Ties ties_;
  TargetRules rules_;
  size_t step_ = 0;
  Faults faults_;
};

DeltaFile open_mapped_delta(Operation& operation, const Path& path, const NameRules& rules, ChangeReport& report) {
  DeltaFile delta = open_delta(operation, path, rules.key);
  if (!delta.packed && !delta.lora) {
    delta.set = mapped(std::move(delta.set), rules.map, operation.inputs());
  } else if (!rules.map.empty()) {
    operation.inputs().open(rules.map);  // So that no output replaces it.
    report.warnings.push_back(
        fmt::format("--map does not apply to {}, which holds no plain tensors to map; --rename does", path.string()));
  }
  return delta;
}

}  // namespace

void plan_deltas(Operation& operation, Plan& plan, const DeltaPaths& deltas, const DeltaOptions& options) {
  if (deltas.empty()) fail_usage("no delta was given");
  plan.policy = {options.saturate, !options.allow_nan};
  DeltaPlanner planner(plan, options);
  for (const Path& path : deltas) {
    const DeltaFile delta = open_mapped_delta(operation, path, options.names, plan.report);
    follow_lineage(delta, plan);
    planner.add(delta);
  }
  planner.finish();
}

}  // namespace pt2kit
