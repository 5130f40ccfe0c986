#include "lib/plan/delta_plan.h"

#include <span>
#include <unordered_map>
#include "formats/checkpoint/xor_delta.h"
#include "formats/support/text.h"
#include "lib/match/folding.h"
#include "lib/match/suggestions.h"
#include "lib/match/ties.h"
#include "lib/plan/lineage.h"
#include "lib/plan/proposals.h"
#include "lib/plan/quantizer.h"
#include "lib/plan/reach.h"
#include "lib/plan/xor_packing.h"

namespace pt2kit {
namespace {

/// One delta's proposals, sorted into those that found their weight and those that found none.
struct Assignment {
  std::map<WeightId, const Proposal*> matched;
  SourceNames names;
  std::vector<const NamedTensor*> taken;
  std::set<const Proposal*> repeated;  // Under a name that the target lacks.
  bool leaves_part_out = false;
};

/// Every fresh bias is zeros, and every fresh norm ones.
bool is_equal_by_chance(const Proposal& a, const Proposal& b) {
  if (a.form != Form::whole || a.elements == 0 || a.values->tensor.is_alias_of(b.values->tensor)) return false;
  const Tensor& values = a.values->tensor;
  const std::string start = values.read_string({0, std::min(values.count(), kChunkElements)});
  return start.substr(size_of(values.dtype)) == start.substr(0, start.size() - size_of(values.dtype));
}

class DeltaPlanner {
 public:
  DeltaPlanner(Plan& plan, const DeltaOptions& options)
      : plan_(plan),
        logical_(plan.result()),
        target_(logical_.target()),
        options_(options),
        matcher_(logical_.quantized(), plan.models, options.names),
        ties_(matcher_, options.names),
        quantizer_(plan, logical_, options.recipe),
        first_change_(plan.changes.size()) {
    for (const Change& change : plan.changes) step_ = std::max(step_, change.step + 1);
  }

  Coverage add(DeltaFile& delta, Job& job) {
    const std::string& file = delta.set.name;
    checks_reach_ &= !delta.is_from_channel;
    if (is_xor_delta(delta.set)) {
      if (delta.set.tensors.empty()) return Coverage::whole_delta;  // slime lists only the tensors that changed.
      pack_xor_delta(delta, plan_, matcher_, options_.reverse, job);
    }
    std::ranges::copy(delta.set.warnings, std::back_inserter(plan_.report.warnings));
    const std::vector<Proposal> proposals = proposals_of(delta, logical_, matcher_);
    Assignment assignment = assign(proposals, file);
    pass_along_ties(assignment);
    if (delta.lora) check_no_tie_is_split(assignment);
    const ScaleFinder scales(delta.set, assignment.taken);
    const size_t first = plan_.changes.size();
    for (const auto& [id, proposal] : assignment.matched)
      add_change(id, *proposal, TargetRules(logical_, &scales), file);
    quantizer_.follow_copies(first);
    // The versions of a channel may differ only in tensors that were not loaded, or in none.
    if (assignment.matched.empty() && faults_.empty() && !(delta.is_from_channel && delta.packed))
      faults_.add("no name in {} matches a tensor of the {}", file, target_.noun());
    if (!faults_.empty()) suggest_flags(assignment, delta.lora.has_value());
    ++step_;
    return coverage_of(assignment, first);
  }

  void finish() {
    matcher_.warn_of_idle_rules(plan_.report.warnings);
    std::vector<WeightId> replaced;
    for (const Change& change : std::span(plan_.changes).subspan(first_change_)) {
      if (change.elements > 0) replaced.push_back(change.id);
    }
    if (checks_reach_) check_reach(plan_, logical_, replaced, faults_);
    faults_.refuse_if_any(fmt::format("cannot apply to {}", target_.name));
  }

 private:
  Assignment assign(const std::vector<Proposal>& proposals, const std::string& file) {
    std::vector<std::string> names;
    for (const Proposal& proposal : proposals) names.push_back(proposal.name);
    const std::vector<NameMatch> matches = matcher_.match(names, faults_, plan_.report.notes);
    given_ = matched_ids(matches);
    Assignment assignment;
    std::vector<const Proposal*> unknown;
    for (size_t i = 0; i < matches.size(); ++i) {
      const Proposal& proposal = proposals[i];
      if (const auto& id = matches[i].id) {
        assignment.matched.emplace(*id, &proposal);
        assignment.names.settled.push_back(names[i]);
        if (proposal.values != nullptr) assignment.taken.push_back(proposal.values);
      } else if (proposal.optional) {
        continue;
      } else if (matches[i].skipped) {
        assignment.leaves_part_out |= matches[i].skipped_id || may_hide_weights();
      } else {
        unknown.push_back(&proposal);
      }
    }
    if (target_.is_checkpoint && !unknown.empty()) drop_repeats(unknown, assignment);
    for (const Proposal* proposal : unknown)
      assignment.names.spare.push_back({proposal->name, proposal->shape, proposal->dtype});
    for (const Proposal* proposal : unknown) note_unknown(proposal->name, file, !assignment.matched.empty());
    refuse_unmerged_lora(assignment.names, faults_);
    return assignment;
  }

  /// A state dict lists every name of a tie, and a checkpoint only one.
  void drop_repeats(std::vector<const Proposal*>& unknown, Assignment& assignment) {
    EqualProposals matched;
    for (const auto& [id, proposal] : assignment.matched) matched.add(*proposal);
    std::erase_if(unknown, [&](const Proposal* proposal) {
      const Proposal* twin = matched.find(*proposal);
      if (twin == nullptr || is_equal_by_chance(*proposal, *twin)) return false;
      assignment.repeated.insert(twin);
      plan_.report.notes.push_back(fmt::format("{} equals {}, and is taken as tied to it", proposal->name, twin->name));
      return true;
    });
  }

  /// Whether a name that matches nothing may still be a weight: an inlined one, or another model's.
  bool may_hide_weights() const { return target_.has_compiled_code(plan_.models) || !plan_.bystanders.empty(); }

  void note_unknown(const std::string& name, const std::string& file, bool do_others_match) {
    plan_.report.unused.push_back(name);
    const bool is_compiled = target_.has_compiled_code(plan_.models);
    if (options_.ignore_unknown && !is_compiled) return;
    faults_.add("{}: {} has it, and the {} has no such tensor", name, file, target_.noun());
    if (is_lora_factor(name)) return;
    if (looks_like_half_of_pair(name))
      faults_.advise("NAME.values goes with NAME.rows or NAME.indices, and the delta lacks one of a pair.");
    if (is_compiled) return faults_.advise(std::string(kInlinedAdvice));
    faults_.advise(do_others_match ? "--ignore-unknown skips names that the target lacks, and --rename changes them."
                                   : "--rename, --rename-regex and --map change names.");
  }

  /// PEFT adapts or copies one module, and leaves the others of a tie as they were. One tensor cannot be both.
  /// Where `ensure_weight_tying` takes effect, which it often does not, the adapter has both names.
  void check_no_tie_is_split(const Assignment& assignment) {
    std::unordered_map<std::string, WeightId> adapted;
    for (const auto& [id, proposal] : assignment.matched) {
      const Weight& weight = target_.at(id);
      if (target_.models[id.model].tied_to_head == id.weight && !assignment.repeated.contains(proposal)) {
        faults_.add("{}: the adapter changes it and not the output layer, but config.json makes them one tensor",
                    weight.name);
        faults_.advise(kUntieAdvice);
      }
      if (!weight.homes.empty() && weight.byte_count() > 0) adapted.emplace(place_of(weight.homes[0]), id);
    }
    for (const WeightId id : target_.tensor_ids(plan_.models)) {
      const Weight& weight = target_.at(id);
      if (weight.homes.empty() || assignment.matched.contains(id)) continue;
      const auto other = adapted.find(place_of(weight.homes[0]));
      if (other == adapted.end() || ties_.first_of(id) == ties_.first_of(other->second)) continue;
      faults_.add("{}: the adapter changes it and not {}, but they are one tensor in the archive",
                  target_.label_of(other->second), target_.label_of(id));
      faults_.advise(kUntieAdvice);
    }
  }

  /// Equal for a tie, transposed or not.
  static std::string place_of(const Home& home) {
    return fmt::format("{} {} {}", home.storage, home.layout.offset, home.layout.extent());
  }

  Coverage coverage_of(const Assignment& assignment, size_t first_change) const {
    if (assignment.leaves_part_out) return Coverage::part_of_delta;
    if (!plan_.notes.is_modified) return Coverage::whole_delta;
    std::set<std::string> settled;
    for (const auto& [id, proposal] : assignment.matched) {
      const bool is_whole = proposal->form == Form::whole || proposal->form == Form::packed;
      if (is_whole && !target_.at(id).homes.empty()) settled.insert(place_of(target_.at(id).homes[0]));
    }
    for (const Change& change : std::span(plan_.changes).subspan(first_change)) {
      if (change.quantization && change.form == Form::whole && !change.window)
        settled.insert(place_of(target_.at(change.id).homes[0]));
    }
    const bool settles_all = std::ranges::all_of(target_.tensor_ids(target_.select_models({})), [&](WeightId id) {
      const Weight& weight = target_.at(id);
      return weight.in_constants() || weight.homes.empty() || logical_.quantized().is_accessory(id) ||
             settled.contains(place_of(weight.homes[0]));
    });
    return settles_all ? Coverage::whole_model : Coverage::whole_delta;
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
    if (proposal.form == Form::packed && proposal.elements == 0 && logical_.is_cache(id)) return;
    try {
      const auto takers = quantized_takers(logical_, id, proposal.form, proposal.dtype, given_);
      for (const QuantizedIndex::Entry* entry : takers) {
        for (const WeightId part : entry->parts) check_has_values(target_.at(part));
        quantizer_.add(*entry, proposal, rules, file, step_);
      }
      if (!takers.empty()) return;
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

  void suggest_flags(Assignment& assignment, bool is_adapter) {
    std::vector<NameAndShape> wanted;
    for (const WeightId id : logical_.quantized().named_ids(plan_.models)) {
      if (!assignment.matched.contains(id))
        wanted.push_back({target_.at(id).name, target_.at(id).meta.layout.shape, target_.at(id).meta.dtype});
    }
    // A LoRA fits a layer either way round.
    for (auto* list : {&wanted, &assignment.names.spare}) {
      for (NameAndShape& item : *list) {
        if (is_adapter && item.shape.size() == 2) std::ranges::sort(item.shape);
      }
    }
    advise_flags(suggest_renames(matcher_, assignment.names, std::move(wanted)).flags, faults_);
  }

  Plan& plan_;
  LogicalWeights logical_;
  const Target& target_;
  const DeltaOptions& options_;
  NameMatcher matcher_;
  Ties ties_;
  Quantizer quantizer_;
  size_t first_change_;
  size_t step_ = 0;
  std::set<WeightId> given_;  // By the present delta.
  bool checks_reach_ = true;
  Faults faults_;
};

DeltaFile open_mapped_delta(Operation& operation, const Path& path, const NameRules& rules, Plan& plan) {
  DeltaFile delta = open_delta(operation, path, rules.key);
  if (!delta.packed && !delta.lora && !is_xor_delta(delta.set)) {
    delta.set = mapped_for(plan.result(), plan.models, std::move(delta.set), rules, operation.inputs());
  } else if (!rules.map.empty()) {
    operation.inputs().open(rules.map);  // So that no output replaces it.
    plan.report.warnings.push_back(
        fmt::format("--map does not apply to {}, which holds no plain tensors to map; --rename does", delta.set.name));
  }
  return delta;
}

void plan_each(Operation& operation, Plan& plan, size_t count, const std::function<DeltaFile(size_t)>& open,
               const DeltaOptions& options) {
  plan.policy = {.saturate = options.saturate,
                 .refuse_nan = !options.allow_nan,
                 .refuse_infinity = options.strict,
                 .max_change = options.max_change};
  DeltaPlanner planner(plan, options);
  for (size_t i = 0; i < count; ++i) {
    DeltaFile delta = open(i);
    if (options.reverse) delta.reverse();
    check_base_version(delta, plan);
    const Coverage coverage = planner.add(delta, operation.job());
    const bool is_named_by_user = !options.version.empty() && i + 1 == count;
    is_named_by_user ? record_version(plan, options.version) : record_step(delta, coverage, plan);
  }
  planner.finish();
}

}  // namespace

void plan_deltas(Operation& operation, Plan& plan, const DeltaPaths& deltas, const DeltaOptions& options) {
  if (deltas.empty()) fail_usage("no delta was given");
  plan_each(
      operation, plan, deltas.size(),
      [&](size_t i) { return open_mapped_delta(operation, deltas[i], options.names, plan); }, options);
}

void plan_delta(Operation& operation, Plan& plan, DeltaFile delta, const DeltaOptions& options) {
  plan_each(operation, plan, 1, [&](size_t) { return std::move(delta); }, options);
}

}  // namespace pt2kit
