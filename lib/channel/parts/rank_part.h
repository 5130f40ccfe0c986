#pragma once

#include <mutex>
#include "lib/channel/parts/part_description.h"
#include "lib/open/operation.h"
#include "pt2kit/channel.h"

namespace pt2kit {

/// Lets a rank find the entry that took its part, so that nobody need tell it.
class PartTrace {
 public:
  /// Says that a part is written, for the entry `slot` or a later one. `base` is the entry that the part changes.
  void record(uint64_t slot, const PartDescription& part, std::optional<LogEntry> base);
  /// The entry that has the rank's slices as the part left them. Nothing if the part was not committed.
  std::optional<LogEntry> find_entry(Channel& channel) const;

 private:
  bool is_in(const Channel& channel, const LogEntry& entry) const;

  mutable std::mutex mutex_;
  std::string channel_id_;
  uint64_t slot_ = 0;  // The slot is 0 until the part is written.
  std::optional<LogEntry> unchanged_base_;
  std::set<std::string> objects_;
};

/// The state behind a `PreparedPart`.
struct RankPart {
  Path location;
  bool is_dry_run = false;
  PartDescription description;
  ChangeReport report;
  std::vector<float> peaks;  // A part that has peaks has nothing else.
  /// The content waits in temporary files. A part has one or both.
  Bytes delta;
  Bytes snapshot;

  /// The part changes either this entry, or the entry that takes the part before it, or nothing.
  std::optional<LogEntry> base;
  std::shared_ptr<const PartTrace> earlier;
  std::shared_ptr<PartTrace> trace = std::make_shared<PartTrace>();
};

/// Stores a part's objects, and returns its description. Any thread may call this while the next part is prepared.
std::string write_rank_part(Operation& operation, const RankPart& part);

}  // namespace pt2kit
