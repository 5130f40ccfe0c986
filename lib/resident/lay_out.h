#pragma once

#include "lib/plan/plan.h"
#include "lib/resident/load.h"

namespace pt2kit {

/// Gives each weight of a plan a device and, there, memory of its own that nothing has been written to.
void lay_out(Plan& plan, LiveWeights& live, const SpaceOpener& open, unsigned threads);

/// Lists one more tensor of the live weights.
void add_tensor(LiveWeights& live, WeightId id, ResidentTensor tensor);

/// Adds a tensor that has no slices yet. The live target will give it a storage after those of `target`.
SlicedTensor& add_sliced_tensor(LiveWeights& live, const Target& target);

}  // namespace pt2kit
