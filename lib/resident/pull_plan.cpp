#include "lib/resident/pull_plan.h"

#include <utility>
#include "formats/channel/route.h"
#include "formats/support/text.h"
#include "lib/channel/whole_weights.h"
#include "lib/match/folding.h"
#include "lib/open/source.h"
#include "lib/plan/delta_plan.h"

namespace pt2kit {
namespace {

void plan_version(Operation& operation, const Channel& channel, const LogEntry& goal, DeltaFile delta, Plan& plan,
                  DeltaOptions options) {
  options.allow_nan = true;  // Its publisher let them in.
  delta.set.metadata[kVersionKey] = goal.version;
  const bool was_modified = std::exchange(plan.notes.is_modified, false);
  plan_delta(operation, plan, std::move(delta), options);
  // It is modified now only if part of the version was left out.
  if (!plan.notes.is_modified) plan.notes.channel_mark = channel.mark_of(goal);
  plan.notes.is_modified |= was_modified;
}

}  // namespace

bool plan_pull_by_deltas(Operation& operation, Channel& channel, const LogEntry& goal, const std::string& mark,
                         Plan& plan, const DeltaOptions& options) {
  const std::shared_ptr<PackedDelta> route =
      options.names.map.empty() ? fetch_route(channel, mark, goal, operation.job()) : nullptr;
  if (!route) return false;
  plan_version(operation, channel, goal,
               {.set = {route->payloads->name(), {}}, .packed = route, .is_from_channel = true}, plan, options);
  return true;
}

void plan_pull_whole(Operation& operation, const std::shared_ptr<Channel>& channel, const LogEntry& goal, Plan& plan,
                     const DeltaOptions& options) {
  TensorSet set =
      mapped_for(plan.source(), plan.models, open_weights(operation, locate(operation, channel, goal).path, {}, {}).set,
                 options.names, operation.inputs());
  std::vector<WeightId> settled;
  plan_version(operation, *channel, goal, delta_of_whole(std::move(set), plan, options.names, true, settled), plan,
               options);
  if (plan.notes.channel_mark.empty()) return;
  const std::vector<std::string> names = weights_left_out(plan, settled);
  plan.notes.is_modified = !names.empty();
  if (!names.empty())
    plan.report.warnings.push_back(
        fmt::format("{} has no values for {}, which stay as they were", channel->name(), printable(first_few(names))));
}

}  // namespace pt2kit
