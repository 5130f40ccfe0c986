#pragma once

#include "formats/channel/channel.h"
#include "pt2kit/verify.h"

namespace pt2kit {

constexpr std::string_view kMendChannel = "restore it from a copy, or publish whole weights with --snapshot";

/// Checks every record and object that a channel's kept versions need, and says which versions are lost. Returns
/// whether the newest version can be read.
bool check_channel(Channel& channel, Job& job, VerifyReport& report);

}  // namespace pt2kit
