#pragma once

#include "lib/channel/channel_watch.h"
#include "lib/open/open_target.h"
#include "pt2kit/pull.h"

namespace pt2kit {

/// Makes `replica` the version of a goal.
PullReport pull_version(const Goal& goal, const Path& replica, bool is_in_place, const Execution& execution);

/// The file that names the entry for which a replica's hook has succeeded. A pull that changes the replica removes it.
Path served_record_of(const Path& replica);

}  // namespace pt2kit
