#pragma once

#include "lib/plan/plan.h"
#include "lib/resident/load.h"

namespace pt2kit {

/// Gives each weight of a plan a device and, there, memory of its own that nothing has been written to.
void lay_out(Plan& plan, LiveWeights& live, const SpaceOpener& open, unsigned threads);

}  // namespace pt2kit
