#pragma once

#include "lib/resident/live_weights.h"

namespace pt2kit {

/// Fails unless the live weights are what the archive gives with the same sources and these deltas.
void check_resident(const LiveWeights& live, const Path& path, const DeltaPaths& deltas, const DeltaOptions& options,
                    const Execution& execution = {});

}  // namespace pt2kit
