#pragma once

#include "formats/channel/channel.h"
#include "pt2kit/channel.h"

namespace pt2kit {

/// Deletes the objects that no reader has needed for the grace period: the objects of pruned versions, and objects that
/// a writer left when it was killed or lost a race.
void sweep_objects(Channel& channel, double grace_seconds, PruneReport& report);

}  // namespace pt2kit
