#include "lib/checks/judge.h"

#include "formats/support/fail.h"
#include "formats/support/text.h"
#include "lib/checks/adapter_rounding.h"
#include "lib/checks/packed_bases.h"
#include "lib/checks/side_effects.h"
#include "lib/checks/value_rules.h"
#include "lib/match/ties.h"

namespace pt2kit {
namespace {

using WeightsByStorage = std::multimap<size_t, WeightId>;

std::string storage_mates(const Target& target, const WeightsByStorage& changed, WeightId id) {
  constexpr size_t kMostNames = 4;
  std::vector<std::string> names;
  for (auto [other, end] = changed.equal_range(target.at(id).views[0].storage); other != end; ++other) {
    if (names.size() == kMostNames) return join(names, ", ") + " and others";
    if (other->second != id) names.push_back(target.label_of(other->second));
  }
  return names.empty() ? "its own elements" : join(names, ", ");
}

void judge_conflicts(const Target& target, const std::vector<Change>& changes, Faults& faults) {
  WeightsByStorage changed;
  std::set<size_t> adapter_passes;
  for (const Change& change : changes) {
    if (change.form == Form::lora) adapter_passes.insert(change.pass);
    const std::vector<StorageView>& views = target.at(change.id).views;
    if (!views.empty()) changed.emplace(views[0].storage, change.id);
  }
  for (const Change& change : changes) {
    if (change.outcome->tally().conflicts == 0) continue;
    faults.add("{}: it is tied to or shares storage with {}, and they are given different values for the same element",
               target.label_of(change.id), storage_mates(target, changed, change.id));
    faults.advise(
        adapter_passes.contains(change.pass)
            ? kUntieAdvice
            : "The source does not tie them, so it needs a target that was saved or exported without that tie.");
  }
}

TensorChange report_of(const Target& target, const Change& change) {
  const Weight& weight = target.at(change.id);
  return with_tally({.model = target.models[change.id.model].name,
                     .name = weight.name,
                     .source = change.source,
                     .source_name = change.source_name,
                     .form = name_of(change.form),
                     .from = std::string(name_of(change.from)),
                     .to = std::string(name_of(weight.meta.dtype)),
                     .elements = change.elements},
                    change.outcome->tally());
}

}  // namespace

TensorChange with_tally(TensorChange change, const EditTally& tally) {
  change.max_error = tally.cast.max_error;
  change.flushed_to_zero = tally.cast.flushed;
  change.saturated = tally.cast.overflow;
  change.nan = tally.cast.nan;
  change.erased = tally.erased;
  return change;
}

void judge(Plan& plan, const ValueRules& rules) {
  const Target& target = plan.result();
  Faults faults(rules.allow);
  std::set<WeightId> changed;
  judge_packed_bases(plan, faults);
  judge_conflicts(target, plan.changes, faults);
  std::vector<const Quantization*> quantizations;
  for (const Change& change : plan.changes) {
    judge_values({.label = target.label_of(change.id),
                  .source = change.source,
                  .from = change.from,
                  .to = target.at(change.id).meta.dtype,
                  .tally = change.outcome->tally().cast,
                  .allowed = allowed_infinities(target, change.id)},
                 rules, faults, plan.report);
    const bool only_checked = change.form == Form::packed && change.outcome->tally().base_chunks == 0;
    if (only_checked || target.holds_nothing_of(change.id)) continue;
    changed.insert(change.id);
    const Quantization* quantization = change.quantization.get();
    if (quantization == nullptr) {
      plan.report.changes.push_back(report_of(target, change));
    } else if (quantizations.empty() || quantizations.back() != quantization) {
      quantizations.push_back(quantization);
      judge_quantization(*quantization, quantization->weight->name, change.source, faults);
      plan.report.changes.push_back(with_quantization(report_of(target, change), *quantization));
    }
  }
  report_quantizations(quantizations, plan.report.notes);
  if (faults.empty()) judge_adapter_rounding(plan, faults);
  faults.refuse_if_any(fmt::format("refusing these values for {}", target.name));
  report_side_effects(plan, changed);
}

}  // namespace pt2kit
