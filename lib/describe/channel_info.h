#pragma once

#include "formats/channel/channel.h"
#include "pt2kit/inspect.h"
#include "pt2kit/verify.h"

namespace pt2kit {

/// The versions that are kept, oldest first.
std::vector<VersionInfo> list_versions(Channel& channel);

/// Reads every record and object that the kept versions need.
void check_channel(Channel& channel, Job& job, VerifyReport& report);

}  // namespace pt2kit
