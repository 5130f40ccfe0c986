#include "lib/channel/version_limit.h"

#include <algorithm>

#include "formats/channel/route.h"
#include "lib/channel/weight_copy.h"
#include "lib/checks/change_limit.h"
#include "lib/edit/channel_edits.h"
#include "lib/edit/packed_edit.h"
#include "lib/open/open_target.h"
#include "lib/sink/sink.h"

namespace pt2kit {
namespace {

void plan_version_change(Plan& plan, const std::shared_ptr<const PackedDelta>& delta) {
  for (const auto& [id, tensor] : weights_named_by(*delta, plan.source()))
    plan.changes.push_back({.id = id,
                            .edit = std::make_shared<PackedEdit>(delta, *tensor),
                            .form = Form::packed,
                            .elements = tensor->changed_words()});
}

/// Runs a plan without writing, and holds it to its `max_change`.
void judge_change(Plan& plan, Job& job) {
  const ChangeLimit limit(plan);
  rehearse(plan, job);
  limit.judge(job);
}

}  // namespace

bool judge_each_version(Operation& operation, const std::shared_ptr<Channel>& channel, uint64_t present,
                        const LogEntry& goal, double limit) {
  if (goal.from == present && !goal.reverts_to) return false;
  std::vector<const LogEntry*> way{&goal};
  while (way.back()->number > present) {
    const uint64_t before = way.back()->reverts_to.value_or(way.back()->from);
    if (before == 0 || (before < channel->newest_prune().first && way.back()->delta)) return false;
    way.push_back(&channel->entry(before));
  }
  std::ranges::reverse(way);

  std::optional<WeightCopy> copy;
  for (size_t i = 1; i < way.size(); ++i) {
    const std::optional<Route> route = route_between(*channel, *way[i - 1], *way[i]);
    if (!route) return false;
    const std::shared_ptr<const PackedDelta> delta = fetch_deltas(*channel, *route, *way[i], operation.job());
    if (delta->changed_words() == 0) continue;
    if (!copy) copy.emplace(open_model(operation, locate(operation, channel, *way[i - 1])).weights(), operation.job());
    {
      Plan plan(copy->target(), copy->target().select_models({}));
      plan.max_change = limit;
      plan_version_change(plan, delta);
      in_context(fmt::format("the step to version {}", printable(way[i]->version)),
                 [&] { judge_change(plan, operation.job()); });
    }
    copy->advance(delta, operation.job());
    copy->record(*channel, *way[i]);
  }
  return true;
}

}  // namespace pt2kit
