#include "lib/checks/side_effects.h"
#include "lib/logical/weight_spans.h"

namespace pt2kit {
void report_side_effects(Plan& plan, const std::set<WeightId>& changed) {
  const Target& target = plan.result();
  const WeightSpans spans(target, {changed.begin(), changed.end()});
  for (const WeightId id : target.tensor_ids(plan.models)) {
    if (changed.contains(id) || plan.emptied.contains(id) ||
        (plan.source().at(id).is_missing() && !target.at(id).is_missing()))
      continue;
    const std::optional<WeightId> other = spans.overlapping(id);
    if (!other) {
      plan.report.unchanged.push_back(target.label_of(id));
      continue;
    }
    const bool is_tie = target.at(id).views[0].layout.same_view(target.at(*other).views[0].layout);
    plan.report.notes.push_back(fmt::format("{} {} too: it shares storage with {}", target.label_of(id),
                                            is_tie ? "changes" : "may change", target.label_of(*other)));
  }
}

}  // namespace pt2kit
