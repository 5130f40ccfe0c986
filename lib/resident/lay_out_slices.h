#pragma once

#include "lib/plan/plan.h"
#include "lib/resident/load.h"

namespace pt2kit {

/// Gives the weights of a plan the caller's own memory. It refuses every slice that does not fit, and writes nothing.
void lay_out_slices(Plan& plan, const std::vector<Slice>& slices, LiveWeights& live, const SpaceOpener& open,
                    unsigned threads);

}  // namespace pt2kit
