#include <algorithm>

#include "formats/support/text.h"
#include "lib/checks/planned_changes.h"
#include "lib/logical/weight_spans.h"
#include "lib/match/copy_finder.h"
#include "lib/match/suggestions.h"

namespace pt2kit {
namespace {

class StalenessCheck {
 public:
  StalenessCheck(PlannedChanges& changes, Faults& faults)
      : changes_(changes),
        logical_(changes.logical),
        target_(changes.target),
        faults_(faults),
        given_(changes.weights()) {
    std::ranges::copy_if(given_, std::back_inserter(replaced_),
                         [&](WeightId id) { return !target_.at(id).views.empty(); });
  }

  void check_other_models() {
    for (const WeightId id : target_.tensor_ids(changes_.plan.bystanders)) {
      const auto other = spans().overlapping(id);
      if (!other) continue;
      faults_.add("{}: it shares storage with {}, which would change too", target_.label_of(*other),
                  target_.label_of(id));
      faults_.advise("To change both, leave out --model and write the name as MODEL:NAME.");
    }
  }

  /// Inductor computes any arithmetic on a weight of one element as it compiles, and still lists the weight.
  void check_folded_scalars() {
    for (const WeightId id : given_) {
      const Weight& weight = target_.at(id);
      if (!target_.models[id.model].compiled || weight.meta.layout.count() != 1 || !changes_.alters(id)) continue;
      faults_.add({Check::folded_scalar,
                   fmt::format("{}: it has one element, so the compiler may have folded its old value into the code",
                               target_.label_of(id)),
                   "Compile the package again with the new value."});
    }
  }

  /// Quantizing one name of a tie leaves no trace but the values. An adapter changes one module, so it is right to
  /// leave such a copy alone. A packed delta was checked when it was made.
  void check_quantized_copies() {
    const auto& entries = logical_.quantized().entries();
    CopyFinder finder;
    for (size_t i = 0; i < entries.size(); ++i) {
      const std::optional<Tensor>& values = entries[i].weight->values;
      if (!values || changes_.is_given(entries[i].parts[0])) continue;
      finder.add_rounded(i, *values,
                         entries[i].weight->parts[0].values.byte_count() < static_cast<uint64_t>(values->count()));
    }
    std::set<size_t> stale;
    for (const Change* change : entries.empty() ? std::vector<const Change*>() : changes_.all()) {
      const WeightId id = change->id;
      if (change->form == Form::lora || change->form == Form::packed || target_.at(id).views.empty() ||
          logical_.quantized().holder_of(id) != nullptr)
        continue;
      for (const size_t copy : finder.copies_of({values_of(id)})) {
        if (entries[copy].floats.model != id.model || !changes_.alters(id) || !stale.insert(copy).second) continue;
        faults_.add("{}: {} is a quantized copy of it, which would go stale", target_.label_of(id),
                    target_.label_of(entries[copy].floats));
        suggest_tie(id, entries[copy].floats);
      }
    }
  }

  void check_unread() {
    std::vector<std::string> idle;
    for (const WeightId id : unread_weights()) {
      if (!has_stale_copy(id)) idle.push_back(target_.label_of(id));
    }
    if (idle.empty()) return;
    const auto reaches_outputs = [&](WeightId id) { return logical_.use_of(id) != Use::unread && changes_.alters(id); };
    const std::string problem =
        fmt::format("the graph never reads {}, so the outputs will not follow that change", first_few(std::move(idle)));
    if (std::ranges::any_of(given_, reaches_outputs)) return changes_.plan.report.warnings.push_back(problem);
    faults_.add(
        {Check::unread, problem + ", and nothing else changes", "Export the model again with the new weights."});
  }

 private:
  Tensor values_of(WeightId id) const { return target_.values_of(target_.at(id).views[0]); }
  const WeightSpans& spans() { return spans_ ? *spans_ : spans_.emplace(target_, replaced_); }
  bool is_kept(WeightId id) { return !changes_.is_given(id) && !spans().overlapping(id); }

  void suggest_tie(WeightId a, WeightId b) {
    faults_.suggest({"--tie " + shell_quoted(target_.label_of(a) + "=" + target_.label_of(b))});
  }

  /// The weights that get other values and are not read, unless the same item also goes to a weight that is read.
  std::vector<WeightId> unread_weights() {
    std::vector<WeightId> unread = replaced_;
    std::erase_if(unread,
                  [&](WeightId id) { return logical_.use_of(id) != Use::unread || logical_.is_idle_counter(id); });
    if (unread.empty()) return unread;
    std::set<std::pair<std::string_view, std::string_view>> read_items;
    for (const Change* change : changes_.all()) {
      if (logical_.use_of(change->id) != Use::unread) read_items.emplace(change->source, change->source_name);
    }
    std::set<WeightId> followed;
    for (const Change* change : changes_.all()) {
      if (read_items.contains({change->source, change->source_name})) followed.insert(change->id);
    }
    std::erase_if(unread, [&](WeightId id) { return followed.contains(id) || !changes_.alters(id); });
    return unread;
  }

  const std::vector<WeightId>& kept_weights() {
    if (kept_) return *kept_;
    std::vector<WeightId>& kept = kept_.emplace(target_.tensor_ids(changes_.plan.models));
    std::erase_if(kept, [&](WeightId id) {
      return target_.at(id).views.empty() || logical_.use_of(id) == Use::unread || !is_kept(id);
    });
    for (size_t i = 0; i < kept.size(); ++i) {
      if (target_.at(kept[i]).kind == WeightKind::parameter) kept_parameters_.add(i, {values_of(kept[i])});
    }
    return kept;
  }

  /// Adds a fault if the graph reads something that was made from an unread weight.
  bool has_stale_copy(WeightId id) {
    const Weight& weight = target_.at(id);
    const auto refuse_derived = [&](WeightId copy) {
      faults_.add("{}: the graph reads {} in its place, which would go stale", target_.label_of(id),
                  target_.label_of(copy));
      faults_.advise("Export the model again with the new weights.");
      return true;
    };
    if (const auto copy = logical_.derived_copy_of(id); copy && is_kept(*copy)) return refuse_derived(*copy);
    if (weight.kind != WeightKind::parameter) return false;

    const std::vector<WeightId>& kept = kept_weights();
    for (const size_t index : kept_parameters_.copies_of({values_of(id)})) {
      const WeightId copy = kept[index];
      if (copy.model != id.model || leaf_name(target_.at(copy).name) != leaf_name(weight.name)) continue;
      faults_.add("{}: the graph never reads it, and reads its copy {}, which would go stale", target_.label_of(id),
                  target_.label_of(copy));
      suggest_tie(id, copy);
      return true;
    }
    for (const WeightId other : kept) {
      const Weight& buffer = target_.at(other);
      if (other.model == id.model && buffer.kind != WeightKind::parameter && is_above(buffer, weight) &&
          appears_within(values_of(id), values_of(other)))
        return refuse_derived(other);
    }
    return false;
  }

  /// Whether a buffer belongs to the module of a weight, or to a module that contains that module.
  static bool is_above(const Weight& buffer, const Weight& weight) {
    const std::string_view owner = parent_module(buffer.name);
    return owner.empty() || is_within(weight.name, owner);
  }

  PlannedChanges& changes_;
  const LogicalWeights& logical_;
  const Target& target_;
  Faults& faults_;
  std::vector<WeightId> given_;
  std::vector<WeightId> replaced_;  // The given weights that had values.
  std::optional<WeightSpans> spans_;
  std::optional<std::vector<WeightId>> kept_;  // The weights that are read, and stay as they are.
  CopyFinder kept_parameters_;
};

}  // namespace

void check_staleness(PlannedChanges& changes, Faults& faults) {
  StalenessCheck check(changes, faults);
  check.check_other_models();
  check.check_folded_scalars();
  check.check_quantized_copies();
  check.check_unread();
}

}  // namespace pt2kit
