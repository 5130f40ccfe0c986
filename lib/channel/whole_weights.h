#pragma once

#include "lib/open/delta_file.h"
#include "lib/plan/plan.h"

namespace pt2kit {

/// Gives every weight the values that it has in `version`, a target of the same channel as the plan's.
void plan_replacement(Plan& plan, const Target& version);
/// Adds the deltas of a channel to a plan for one of its versions.
void plan_channel_delta(Plan& plan, const std::shared_ptr<const PackedDelta>& delta);

/// All the weights of a model as a delta, without those that the plan's target has already and could not take, as an
/// inlined constant. `settled` receives those. With `is_published`, a tensor that cannot be read is known not to
/// differ.
DeltaFile delta_of_whole(TensorSet set, const Plan& plan, const NameRules& rules, bool is_published,
                         std::vector<WeightId>& settled);
/// The parameters and buffers that neither the plan sets nor are `settled`.
std::vector<std::string> weights_left_out(const Plan& plan, std::vector<WeightId> settled);

}  // namespace pt2kit
