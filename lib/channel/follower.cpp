#include "lib/channel/follower.h"

#include "formats/channel/route.h"
#include "formats/checkpoint/config_changes.h"
#include "formats/checkpoint/model_config.h"
#include "formats/support/text.h"
#include "lib/channel/version_limit.h"
#include "lib/logical/weight_spans.h"
#include "lib/open/open_target.h"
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

/// The weights that are tied to a weight in `given`, and are not in `given` themselves.
std::set<std::string> tied_to(const Target& target, const std::vector<size_t>& models,
                              const std::set<WeightId>& given) {
  std::set<std::string> tied;
  const WeightSpans spans(target, {given.begin(), given.end()});
  for (const WeightId id : target.tensor_ids(models)) {
    const std::optional<WeightId> other = given.contains(id) ? std::nullopt : spans.overlapping(id);
    if (other && share_elements(target, id, *other)) tied.insert(target.label_of(id));
  }
  return tied;
}

std::set<WeightId> matched_weights(const DeltaPlanner& planner) {
  std::set<WeightId> ids;
  for (const auto& [id, match] : planner.matcher().sources().back()->matches) ids.insert(id);
  return ids;
}

}  // namespace

Follower::Follower(Operation& operation, const std::shared_ptr<Channel>& channel, const LogEntry& goal,
                   const std::string& entry_id, const DeltaOptions& options)
    : operation_(operation), channel_(channel), goal_(goal), entry_id_(entry_id), options_(options) {}

void Follower::check_is_same_model(Plan& plan) {
  const LogEntry* const present = channel_->find_entry(entry_id_);
  if (!channel_->number_in(entry_id_) || (present != nullptr && present->files_at == goal_.files_at)) return;
  Faults faults(operation_.rules().allow);
  const std::string version = fmt::format("version {}", printable(goal_.version));
  if (present != nullptr && present->graph_at != goal_.graph_at)
    faults.add({Check::config, version + " has another graph", "Load the model again."});
  const OpenTarget opened = open_model(operation_, locate(operation_, channel_, goal_, Needs::names));
  for (const size_t index : plan.models) {
    const Model& own = plan.source().models[index];
    const auto theirs = std::ranges::find(opened.weights().models, own.name, &Model::name);
    if (theirs == opened.weights().models.end()) continue;
    const ConfigChanges changes = config_changes(model_config_of(own.clues), model_config_of(theirs->clues));
    for (const std::string& change : changes.of_model)
      faults.add({Check::config, fmt::format("{} changes {}", version, change), "Load the model again."});
    if (!changes.of_use.empty())
      operation_.warn(printable(
          fmt::format("{} changes {}, which a live model does not take", version, join(changes.of_use, " and "))));
  }
  faults.refuse_if_any(fmt::format("{} stays on its version, since it would be another model", plan.source().name));
}

bool Follower::plan_by_deltas(Plan& plan) {
  const std::shared_ptr<PackedDelta> route =
      options_.names.map.empty() ? fetch_route(*channel_, entry_id_, goal_, operation_.job()) : nullptr;
  if (!route) return false;
  bytes_to_read_ = route->payloads->size();
  const bool was_modified = plan.provenance.is_modified;
  bool splits_tie = false;
  plan_version(plan, [&](DeltaPlanner& planner) {
    planner.add({.set = {route->payloads->name(), {}, {{kVersionKey, goal_.version}}},
                 .packed = route,
                 .is_from_channel = true});
    // The deltas list only what changes. If the channel has two tensors where these weights have one, and only one of
    // the two changes, the whole version shows the conflict.
    splits_tie = !std::ranges::includes(plan.provenance.tied_to_channel,
                                        tied_to(plan.source(), plan.models, matched_weights(planner)));
    return !was_modified;
  });
  return !splits_tie;
}

void Follower::plan_whole(Plan& plan) {
  Location& location = locate(operation_, channel_, goal_);
  TensorSet set = open_weights(operation_, location, {}, {}).set;
  bytes_to_read_ = goal_.snapshot_bytes + (location.deltas ? location.deltas->payloads->size() : 0);
  set.metadata[kVersionKey] = goal_.version;
  plan_version(plan, [&](DeltaPlanner& planner) {
    std::vector<std::string> kept;
    const std::vector<WeightId> lacking = planner.add_whole(std::move(set), true);
    plan.provenance.tied_to_channel = tied_to(plan.source(), plan.models, matched_weights(planner));
    for (const WeightId id : lacking) {
      const std::string name = planner.target().label_of(id);
      kept.push_back(name);
      if ((plan.logical().is_trained(id) || may_be_learned(plan, id)) && plan.logical().use_of(id) != Use::unread)
        planner.faults().add(
            {Check::missing_weights,
             fmt::format("{}: the channel has no values for it, so it would stay the old model's", name),
             "Publish the model's whole state dict, or load the model from the channel."});
    }
    if (channel_->number_in(entry_id_))
      planner.faults().advise("If the channel's model has other shapes or names now, load the model again.");
    if (!kept.empty())
      plan.report.warnings.push_back(fmt::format("{} has no values for {}, which stay as they were", channel_->name(),
                                                 printable(first_few(kept))));
    return lacking.empty();
  });
}

void Follower::plan_version(Plan& plan, const std::function<bool(DeltaPlanner&)>& add) const {
  // The publisher has checked each version against the channel's own model, and against no other graph.
  const bool is_own_model = channel_->number_in(plan.source().provenance.channel_entry).has_value();
  DeltaPlanner planner(operation_, plan, options_,
                       is_own_model ? DeltaPlanner::Purpose::describe : DeltaPlanner::Purpose::serve);
  plan.provenance.is_modified = false;
  const bool is_exact = add(planner);
  planner.finish(fmt::format("cannot pull {} into {}", channel_->name(), plan.source().name));

  // The planner calls the weights modified only if part of the version was left out.
  const bool is_part_left_out = plan.provenance.is_modified;
  record_entry(*channel_, goal_, plan.provenance);
  if (is_part_left_out) plan.provenance.channel_entry.clear();
  plan.provenance.is_modified = is_part_left_out || !is_exact;

  const std::optional<uint64_t> present = channel_->number_in(entry_id_);
  if (!present || !options_.max_change) return;
  if (goal_.number < *present) plan.max_change.reset();  // Going back is a revert.
  plan.judge_versions = [this, present, limit = *options_.max_change] {
    return judge_each_version(operation_, channel_, *present, goal_, limit);
  };
}

}  // namespace pt2kit
