#pragma once

#include "formats/channel/channel.h"
#include "pt2kit/channel.h"

namespace pt2kit {

/// The size of the objects that the versions would need after a prune.
uint64_t bytes_needed_after(Channel& channel, const PruneRecord& prune);

/// Deletes the objects that no reader has needed for the grace period: the objects of pruned versions, and objects that
/// a writer left when it was killed or lost a race. It deletes nothing while a record that it must trust is damaged.
void sweep_objects(Channel& channel, double grace_seconds, PruneReport& report);

}  // namespace pt2kit
