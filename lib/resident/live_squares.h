#pragma once

#include "lib/plan/plan.h"
#include "lib/resident/live_weights.h"

namespace pt2kit {

/// Does `Plan::sum_old_squares` for live weights. A weight that has any part on the host gets no answer.
void sum_live_squares(const LiveWeights& live, std::span<OldSquares> questions);

}  // namespace pt2kit
