#pragma once

#include "formats/channel/channel_writer.h"
#include "lib/open/location.h"
#include "lib/plan/plan.h"
#include "pt2kit/channel.h"

namespace pt2kit {

/// What a publisher was asked to publish: a source, or else an old version, some deltas, or both.
struct Publication {
  Path source = {};
  DeltaPaths deltas = {};
  std::optional<std::string> reverted = {};
  std::string version = {};
};

/// Plans the change from a channel's newest version, which is the plan's source. Returns the version that its deltas
/// name, if they do.
std::optional<std::string> plan_next_version(Operation& operation, const std::shared_ptr<Channel>& channel, Plan& plan,
                                             const Publication& publication, const PublishOptions& options);

}  // namespace pt2kit
