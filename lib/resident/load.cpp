#include "lib/resident/load.h"

#include "lib/extract/sharding.h"
#include "lib/fill/fill.h"
#include "lib/fill/placement.h"
#include "lib/resident/lay_out.h"
#include "lib/resident/lay_out_slices.h"
#include "lib/resident/lent_overlap.h"
#include "lib/resident/live_target.h"
#include "lib/resident/load_sink.h"

namespace pt2kit {
namespace {

LoadOptions on_current_gpu(LoadOptions options) {
  options.device = with_current_gpu(options.device);
  for (auto& [key, device] : options.place) device = with_current_gpu(device);
  return options;
}

/// Plans the values of the weights, which have no memory yet.
void plan_values(Operation& operation, Plan& plan, LiveWeights& live) {
  plan.bystanders.clear();  // The other models are not loaded.
  plan_fill(operation, plan, live.options);
  if (live.options.weights.empty() && !plan.provenance.is_modified)
    plan.provenance.channel_entry = plan.source().provenance.channel_entry;
  operation.inherit_permissions();
  live.readers = operation.readers();
}

void fill_memory(Operation& operation, Plan& plan, LiveWeights& live) {
  LoadSink sink(plan, live);
  live.report = carry_out(operation, plan, sink);
  live.report.unchanged.clear();
  live.target = live_target(std::move(plan.reshape()), live);
  live.target.provenance = plan.provenance;
}

}  // namespace

OnDamage on_damage_for(const LoadOptions& options) {
  return asks_for_shard(options.shard) || !options.verify ? OnDamage::ignore : OnDamage::fail;
}

LiveWeights load_weights(Operation& operation, const Target& target, const LoadOptions& options,
                         const SpaceOpener& open) {
  LiveWeights live{.models = target.select_models(options.model), .options = on_current_gpu(options)};
  Plan plan(target, live.models);
  if (asks_for_shard(options.shard)) plan.report.notes.emplace_back(kPartialReadNote);
  check_place_keys(target, live.models, live.options);
  // A GPU that was asked for must be there, even if nothing ends up on it.
  if (!options.device.empty()) {
    const Device device = parse_target_device(live.options.device);
    live.spaces[device.text()] = open(device, operation.job().threads());
  }
  plan_values(operation, plan, live);
  lay_out(plan, live, open, operation.job().threads());
  fill_memory(operation, plan, live);
  return live;
}

LiveWeights attach_weights(Operation& operation, const Target& target, const std::vector<Slice>& slices,
                           const LoadOptions& options, const SpaceOpener& open) {
  if (!options.device.empty() || !options.place.empty() || asks_for_shard(options.shard))
    fail_usage("the slices say where the weights lie, so device, place and shard do not apply");
  LiveWeights live{.models = target.select_models(options.model), .options = options};
  Plan plan(target, live.models);
  plan_values(operation, plan, live);
  lay_out_slices(plan, slices, live, open, operation.job().threads());
  check_apart_from_loans(operation, slices, options.weights.empty());
  fill_memory(operation, plan, live);
  return live;
}

}  // namespace pt2kit
