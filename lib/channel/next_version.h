#pragma once

#include "formats/channel/channel_writer.h"
#include "lib/open/source.h"
#include "lib/plan/plan.h"
#include "pt2kit/channel.h"

namespace pt2kit {

class PartSet;

/// What a publisher was asked to publish: a source, or else an old version, some deltas, or both, or else some parts.
struct Publication {
  Path source = {};
  DeltaPaths deltas = {};
  std::optional<std::string> reverted = {};
  NewVersion version = {};
  /// If these parts make up a fresh version, the source has its names and shapes, and no values.
  const PartSet* parts = nullptr;
};

/// Plans the change from a version of a channel, which is the plan's source and has the entry `base`.
void plan_next_version(Operation& operation, const std::shared_ptr<Channel>& channel, const LogEntry& base, Plan& plan,
                       const Publication& publication, const PublishOptions& options);

/// Plans the change that one rank's slices make. Returns the weights that the rank does not name.
std::vector<WeightId> plan_slices(Operation& operation, Plan& plan, const Publication& publication,
                                  const PublishOptions& options);

/// How the graph of an archive differs from that of a channel's version.
std::vector<std::string> graph_changes(Operation& operation, const std::shared_ptr<Channel>& channel,
                                       const LogEntry& base, const Source& source, const std::string& model,
                                       std::vector<std::string>& warnings);

}  // namespace pt2kit
