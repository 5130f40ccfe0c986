#pragma once

#include "lib/open/operation.h"
#include "lib/plan/plan.h"
#include "lib/resident/live_weights.h"

namespace pt2kit {

/// Does `write_undo` for live weights. Each tile is edited and compared where it lies, so only the change leaves a GPU.
void write_live_undo(Operation& operation, Plan& plan, const LiveWeights& live, const Provenance& provenance,
                     const Path& path);

}  // namespace pt2kit
