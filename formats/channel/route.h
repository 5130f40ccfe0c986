#pragma once

#include "formats/channel/channel.h"
#include "formats/packed/packed_delta.h"

namespace pt2kit {

/// Fetches and checks the deltas that lead from the first of some entries to the last, and joins them.
std::shared_ptr<PackedDelta> fetch_deltas(const Channel& channel, std::span<const LogEntry> entries, Job& job);

/// The entries from the one whose snapshot a version is built from, up to its own.
std::vector<LogEntry> entries_from_base(Channel& channel, const LogEntry& entry);

/// The delta from the version that has `mark` to `goal`, forwards or backwards. Null if a snapshot is the cheaper way,
/// or the only one.
std::shared_ptr<PackedDelta> fetch_route(Channel& channel, const std::string& mark, const LogEntry& goal, Job& job);

}  // namespace pt2kit
