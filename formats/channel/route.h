#pragma once

#include "formats/channel/channel.h"
#include "formats/packed/packed_delta.h"

namespace pt2kit {

/// Fetches and checks the deltas that lead from the first of some entries to the last, and joins them.
std::shared_ptr<PackedDelta> fetch_deltas(const Channel& channel, std::span<const LogEntry> entries, Job& job);

/// The entries that a version is built from: the one with the snapshot, and all later ones up to `entry`.
std::vector<LogEntry> entries_from_base(Channel& channel, const LogEntry& entry);

/// The delta from the version that has `entry_id` to `goal`, forwards or backwards. Returns null if a snapshot is the
/// cheaper way, or the only way.
std::shared_ptr<PackedDelta> fetch_route(Channel& channel, const std::string& entry_id, const LogEntry& goal, Job& job);

}  // namespace pt2kit
