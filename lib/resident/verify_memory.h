#pragma once

#include "lib/resident/live_weights.h"
#include "pt2kit/verify.h"

namespace pt2kit {

/// Reads the live weights where they lie, and names the weights that no longer have their expected checksum.
VerifyReport verify_memory(const LiveWeights& live, const Expectations& expected, const Job& job);

}  // namespace pt2kit
