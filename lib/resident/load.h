#pragma once

#include <functional>
#include "lib/open/operation.h"
#include "lib/resident/live_weights.h"

namespace pt2kit {

using SpaceOpener = std::function<std::shared_ptr<MemorySpace>(const Device&, unsigned threads)>;

/// What the operation that opens the target should do about damage.
OnDamage on_damage_for(const LoadOptions& options);

/// Fills the placeholders, puts every weight on its device, and finishes the operation. The result holds no file.
LiveWeights load_weights(Operation& operation, const Target& target, const LoadOptions& options,
                         const SpaceOpener& open = open_space);

/// Like `load_weights`, for weights that go into the caller's own memory.
LiveWeights attach_weights(Operation& operation, const Target& target, const std::vector<Slice>& slices,
                           const LoadOptions& options, const SpaceOpener& open = open_space);

}  // namespace pt2kit
