#include "lib/resident/pull_plan.h"

#include "formats/channel/route.h"
#include "formats/support/text.h"
#include "lib/channel/step_limit.h"
#include "lib/open/source.h"

namespace pt2kit {
namespace {

/// Whether a buffer may hold what training learned, as a batch norm's statistics and a router's bias do. A buffer that
/// the graph writes is a cache, and the others are made from the config, so a state dict often lacks them.
bool may_be_learned(const Plan& plan, WeightId id) {
  const Weight& weight = plan.source().at(id);
  if (leaf_name(weight.name).starts_with("running_")) return true;
  return is_floating(weight.meta.dtype) && plan.logical().use_of(id) != Use::written &&
         !matches_any({"*inv_freq", "*mask*", "*attn.bias", "*_cached"}, weight.name);
}

}  // namespace

PullPlanner::PullPlanner(Operation& operation, const std::shared_ptr<Channel>& channel, const LogEntry& goal,
                         const std::string& mark, const DeltaOptions& options)
    : operation_(operation), channel_(channel), goal_(goal), mark_(mark), options_(options) {}

bool PullPlanner::plan_by_deltas(Plan& plan) const {
  const std::shared_ptr<PackedDelta> route =
      options_.names.map.empty() ? fetch_route(*channel_, mark_, goal_, operation_.job()) : nullptr;
  if (!route) return false;
  const bool was_modified = plan.notes.is_modified;
  plan_version(plan, [&](DeltaPlanner& planner) {
    planner.add({.set = {route->payloads->name(), {}, {{kVersionKey, goal_.version}}},
                 .packed = route,
                 .is_from_channel = true});
    return !was_modified;
  });
  return true;
}

void PullPlanner::plan_whole(Plan& plan) const {
  TensorSet set = open_weights(operation_, locate(operation_, channel_, goal_).path, {}, {}).set;
  set.metadata[kVersionKey] = goal_.version;
  plan_version(plan, [&](DeltaPlanner& planner) {
    std::vector<std::string> kept;
    const std::vector<WeightId> lacking = planner.add_whole(std::move(set), true);
    for (const WeightId id : lacking) {
      const std::string name = planner.target().label_of(id);
      kept.push_back(name);
      if ((plan.logical().is_trained(id) || may_be_learned(plan, id)) && plan.logical().use_of(id) != Use::unread)
        planner.faults().add(
            {Check::missing_weights,
             fmt::format("{}: the channel has no values for it, so it would stay the old model's", name),
             "Publish the model's whole state dict, or load the model from the channel."});
    }
    if (!kept.empty())
      plan.report.warnings.push_back(fmt::format("{} has no values for {}, which stay as they were", channel_->name(),
                                                 printable(first_few(kept))));
    return lacking.empty();
  });
}

void PullPlanner::plan_version(Plan& plan, const std::function<bool(DeltaPlanner&)>& add) const {
  // The publisher has checked each version against the channel's own model, and against no other graph.
  const bool is_own_model = channel_->number_in(plan.source().notes.channel_mark).has_value();
  DeltaPlanner planner(operation_, plan, options_,
                       is_own_model ? DeltaPlanner::Purpose::describe : DeltaPlanner::Purpose::serve);
  plan.notes.is_modified = false;
  const bool is_exact = add(planner);
  planner.finish(fmt::format("cannot pull {} into {}", channel_->name(), plan.source().name));

  // The planner marks the weights as modified only if part of the version was left out.
  if (!plan.notes.is_modified) plan.notes.channel_mark = channel_->mark_of(goal_);
  plan.notes.is_modified |= !is_exact;
  plan.notes.adapters = goal_.adapters;

  const std::optional<uint64_t> present = channel_->number_in(mark_);
  if (!present || !options_.max_change) return;
  if (goal_.number < *present) plan.max_change.reset();  // Going back is a revert.
  plan.judge_steps = [this, present, limit = *options_.max_change] {
    return judge_each_step(operation_, channel_, *present, goal_, limit);
  };
}

}  // namespace pt2kit
