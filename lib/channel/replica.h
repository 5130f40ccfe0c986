#pragma once

#include "lib/open/location.h"
#include "pt2kit/channel.h"

namespace pt2kit {

/// Makes `replica` the version of `goal`, and finishes the operation.
PullReport pull_version(Operation& operation, const std::shared_ptr<Channel>& channel, const LogEntry& goal,
                        const Path& replica);

}  // namespace pt2kit
