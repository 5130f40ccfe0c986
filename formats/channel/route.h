#pragma once

#include "formats/channel/channel.h"
#include "formats/channel/snapshot.h"
#include "formats/packed/packed_delta.h"

namespace pt2kit {

// Each entry names the entry that its delta changes, so the versions of a channel form trees. A route is a path in one.

/// One entry's delta, taken forwards or backwards. The entry belongs to the channel, or to whoever asked for the route.
struct Link {
  const LogEntry* entry;
  bool is_backwards = false;
};
using Route = std::vector<Link>;

/// The way between two entries. Returns nothing if no deltas join them, or too many.
std::optional<Route> route_between(Channel& channel, const LogEntry& start, const LogEntry& goal);

/// Fetches and checks the deltas of a route that leads to `goal`, and joins them.
std::shared_ptr<PackedDelta> fetch_deltas(const Channel& channel, const Route& route, const LogEntry& goal, Job& job);

/// The delta from the version that has `entry_id` to `goal`. Returns null if a snapshot is the cheaper way, or the only
/// sound way.
std::shared_ptr<PackedDelta> fetch_route(Channel& channel, const std::string& entry_id, const LogEntry& goal, Job& job);

/// A snapshot, and the way from it to a version.
struct Origin {
  const LogEntry* base;
  StoredObject manifest;
  Route route;

  /// The files of the version, with the weights as the snapshot has them.
  Snapshot files_of(const Channel& channel, const LogEntry& version) const;
};

/// The nearest snapshot on the way back from an entry, as `prune` knows the snapshots.
Origin origin_of(Channel& channel, const LogEntry& entry, const PruneRecord& prune);

/// Calls `attempt` with an entry's own origin. If that is damaged, it tries the snapshot before, and then the newest.
void with_sound_origin(Channel& channel, const LogEntry& entry, const std::function<void(const Origin&)>& attempt);

/// The files of a version, for a reader that wants no values. They can be found though a delta or an entry is lost.
Snapshot files_of_version(Channel& channel, const LogEntry& entry);

}  // namespace pt2kit
