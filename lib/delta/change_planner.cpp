#include "lib/delta/change_planner.h"

#include <algorithm>

#include "lib/checks/planned_changes.h"

namespace pt2kit {

ChangePlanner::ChangePlanner(Operation& operation, Plan& plan, const NameRules& rules, Purpose purpose)
    : value_rules_(operation.rules()),
      plan_(plan),
      purpose_(purpose),
      of_filled_(&plan.result() == &plan.source() ? nullptr : std::make_unique<LogicalWeights>(plan.result())),
      logical_(of_filled_ ? *of_filled_ : plan.logical()),
      faults_(value_rules_.allow),
      matcher_(logical_, plan.models, !plan.bystanders.empty(), rules, operation.inputs(), faults_, plan.report),
      quantizer_(plan, logical_, value_rules_.recipe),
      first_change_(plan.changes.size()) {
  for (const Change& change : plan.changes) first_pass_ = std::max(first_pass_, change.pass + 1);
  check_recipe(value_rules_, logical_.quantized());
}

void ChangePlanner::add(const MatchedSource& source, const Match& match, size_t pass) {
  const SourceEdits& edits = edits_.try_emplace(&source, source, logical_).first->second;
  try {
    if (!needs_no_change(source, match, edits.rules())) add_or_fail(edits, match, pass);
  } catch (const Error& error) {
    faults_.add_error(logical_.target().label_of(match.id), error, edits.file());
    if (error.kind() == ErrorKind::wrong_base)
      faults_.advise("'pt2 make-delta --like ARCHIVE' makes a delta in an archive's dtypes.");
  }
}

// A whole state dict also holds the weights that cannot be changed, such as inlined ones. That is no fault while it
// gives them the values that they have.
bool ChangePlanner::needs_no_change(const MatchedSource& source, const Match& match, const TargetRules& rules) const {
  const Weight& weight = logical_.target().at(match.id);
  const SourceItem& item = *match.item;
  if (item.form == Form::packed) return item.elements == 0 && logical_.is_cache(match.id);
  if (item.form != Form::whole || !match.quantized.empty()) return false;
  // A scale of activations has another meaning in another scheme, so the target keeps its own.
  if (!item.values->accessory_of.empty() && logical_.quantized().is_accessory(match.id))
    return item.values->accessory_of != logical_.quantized().served_by(match.id).scheme;
  if (!item.values->unreadable.empty()) {
    const bool is_known_equal = source.file.is_from_channel || purpose_ == Purpose::describe;
    return !weight.meta.opaque.empty() && (is_known_equal || same_raw_bytes(item.values->raw, weight.raw));
  }
  return purpose_ == Purpose::serve && !weight.views.empty() && !weight.is_placeholder() &&
         !rules.why_unchangeable(match.id).empty() &&
         logical_.target().values_of(weight.views[0]).has_values_of(item.values->tensor);
}

void ChangePlanner::add_or_fail(const SourceEdits& edits, const Match& match, size_t pass) {
  const SourceItem& item = *match.item;
  const auto check_changeable = [&](WeightId id) {
    const bool is_needed = purpose_ == Purpose::serve || !logical_.target().at(id).meta.opaque.empty();
    if (const std::string reason = is_needed ? edits.rules().why_unchangeable(id) : ""; !reason.empty())
      refuse("{}", reason);
  };
  for (const QuantizedIndex::Entry* entry : match.quantized) {
    for (const WeightId part : entry->parts) check_changeable(part);
    quantizer_.add(*entry, item, edits, pass);
  }
  if (!match.quantized.empty()) return;

  if (item.form != Form::packed || item.elements > 0) check_changeable(match.id);
  const Change& change = plan_.changes.emplace_back(Change{.id = match.id,
                                                           .pass = pass,
                                                           .edit = edits.edit_for(item, match.id),
                                                           .form = item.form,
                                                           .source = edits.file(),
                                                           .source_name = item.name,
                                                           .from = item.dtype,
                                                           .elements = item.elements});
  change.outcome->add(change.edit->tally_before_runs());
  if (item.form == Form::lora && !item.pair->base)
    plan_.adapter_sums.push_back({match.id, pass, edits.exact_sum_for(*item.pair, match.id), change.outcome.get()});
}

void ChangePlanner::check() {
  matcher_.warn_of_idle_rules();
  if (purpose_ == Purpose::describe) return;
  PlannedChanges changes(plan_, matcher_, first_change_, first_pass_);
  check_staleness(changes, faults_);
  check_quantized_changes(changes, faults_);
}

void check_recipe(const ValueRules& rules, const QuantizedIndex& quantized) {
  chosen_recipe(rules.recipe);  // This fails for an unknown name.
  if (!rules.recipe.empty() && quantized.entries().empty())
    fail_usage("--recipe {} chooses how floats are quantized for a quantized target, and {} has no quantized weight",
               rules.recipe, quantized.target().name);
}

}  // namespace pt2kit
