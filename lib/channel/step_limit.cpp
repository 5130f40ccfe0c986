#include "lib/channel/step_limit.h"

#include <algorithm>

#include "formats/channel/route.h"
#include "lib/channel/weight_copy.h"
#include "lib/channel/whole_weights.h"
#include "lib/open/open_target.h"
#include "lib/plan/change_limit.h"
#include "lib/sink/sink.h"

namespace pt2kit {
namespace {

bool changes_values(const PackedDelta& delta) {
  return std::ranges::any_of(delta.tensors, [](const PackedTensor& tensor) {
    return std::ranges::any_of(tensor.chunks, &PackedChunk::changed);
  });
}

}  // namespace

void judge_change(Plan& plan, Job& job) {
  const ChangeLimit limit(plan);
  rehearse(plan, job);
  limit.judge(job);
}

bool judge_each_step(Operation& operation, const std::shared_ptr<Channel>& channel, uint64_t present,
                     const LogEntry& goal, double limit) {
  if (goal.number == present + 1 && !goal.reverts_to) return false;
  std::vector<LogEntry> way{goal};
  while (way.back().number > present) {
    const uint64_t before = way.back().reverts_to.value_or(way.back().number - 1);
    if (before < channel->newest_prune().first) return false;
    way.push_back(channel->entry(before));
  }
  std::ranges::reverse(way);

  std::optional<WeightCopy> copy;
  for (size_t i = 1; i < way.size(); ++i) {
    const std::shared_ptr<const PackedDelta> step =
        fetch_deltas(*channel, channel->entries(way[i - 1].number, way[i].number), operation.job());
    if (!changes_values(*step)) continue;
    if (!copy)
      copy.emplace(open_model(operation, locate(operation, channel, way[i - 1]).path).weights(), operation.job());
    {
      Plan plan(copy->target(), copy->target().select_models({}));
      plan.max_change = limit;
      plan_channel_delta(plan, step);
      in_context(fmt::format("the step to version {}", printable(way[i].version)),
                 [&] { judge_change(plan, operation.job()); });
    }
    copy->advance(step, WeightCopy::Origin::channel, channel->name() + "@" + printable(way[i].version), {},
                  operation.job());
  }
  return true;
}

}  // namespace pt2kit
