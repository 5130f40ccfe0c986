#pragma once

#include "formats/channel/channel.h"

namespace pt2kit {

// A cache may go on saying that a new file is absent, and a mirror copies files in any order. So a reader may learn of
// a version before it can read all of it. Such a reader is early, and takes the last version that is whole.

/// Says that the version that was asked for is not whole yet.
struct Delay {
  std::string cause;
  /// Whether nothing after the reader's own version is whole.
  bool keeps_own_version = false;
};

/// The warning for a reader that has another version than it asked for.
std::string delay_warning(const Delay& delay, const std::string& version);

/// Calls `attempt` with the version that a text names. If that is the newest or a tagged version, and the attempt fails
/// for a file that is absent, it is made again with the last whole version, unless the reader has that. `own_entry_id`
/// gives the id of the reader's version, or "".
std::optional<Delay> read_arrived_version(Channel& channel, const std::optional<std::string>& text,
                                          const std::function<std::string()>& own_entry_id,
                                          const std::function<void(const LogEntry&)>& attempt);

}  // namespace pt2kit
