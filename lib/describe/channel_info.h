#pragma once

#include "formats/channel/channel.h"
#include "pt2kit/inspect.h"

namespace pt2kit {

/// The versions that a channel keeps, oldest first. A version whose record is lost is left out.
std::vector<VersionInfo> list_versions(Channel& channel);
/// The last moves of a channel's tags, oldest first.
std::vector<TagMove> list_tag_moves(Channel& channel);

}  // namespace pt2kit
