#pragma once

#include "formats/packed/packed_delta.h"
#include "formats/target/target.h"
#include "lib/edit/view_edit.h"

namespace pt2kit {

/// The weight of a channel's version that each tensor of the channel's delta is for. Fails unless they fit.
std::vector<std::pair<WeightId, const PackedTensor*>> weights_named_by(const PackedDelta& delta, const Target& version);

/// The edits that take one version of a channel along the channel's delta. They fail where it does not fit.
StorageEdits edits_along(const std::shared_ptr<const PackedDelta>& delta, const Target& version);

/// Makes the storages of a channel's snapshot read as the version that a delta leads to.
void patch_storages(const std::shared_ptr<const PackedDelta>& delta, Target& snapshot);

}  // namespace pt2kit
