#pragma once

#include "lib/resident/live_weights.h"

namespace pt2kit {

/// The target that was loaded, with the live memory instead of its files.
Target live_target(Target loaded, const LiveWeights& live);

}  // namespace pt2kit
