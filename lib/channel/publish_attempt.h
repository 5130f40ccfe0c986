#pragma once

#include "lib/channel/channel_sink.h"
#include "lib/channel/fresh_version.h"
#include "lib/channel/next_version.h"
#include "lib/channel/parts/known_layout.h"
#include "lib/channel/stored_version.h"

namespace pt2kit {

/// What a publisher remembers from one version to the next.
struct PublisherMemory {
  std::optional<WeightCopy> copy;
  std::optional<KnownLayout> layout;  // A publisher that commits parts has this in place of a copy.
  StoredVersion stored;
  std::optional<LogEntry> last_written;
};

/// One attempt to add an entry to a channel that has some. Each way returns nothing if another publisher came first.
class PublishAttempt {
 public:
  /// All arguments must outlive the attempt.
  PublishAttempt(Operation& operation, const std::shared_ptr<Channel>& channel, const Publication& publication,
                 const PublishOptions& options, PublisherMemory& memory);

  /// Stores what changes. A revert alone only names the old entry.
  std::optional<PublishReport> as_change();
  /// Stores the source whole in the layout of the last snapshot, and needs none of the deltas since.
  std::optional<PublishReport> into_last_layout();
  /// Stores the source whole as it is. `must_bring_config` says that the channel's config is known not to fit it.
  std::optional<PublishReport> afresh(bool must_bring_config);
  /// Commits parts that are in the channel's layout.
  std::optional<PublishReport> from_parts(const PartSet& parts);

  /// Whether `as_change` was refused because the source does not fit the channel.
  bool is_misfit() const { return is_misfit_; }
  /// The damage that `as_change` went round by a snapshot, if it found some.
  const std::optional<std::string>& damage() const { return damage_; }

 private:
  Channel* channel_to_write() const { return publication_.version.dry_run ? nullptr : channel_.get(); }
  LogEntry entry_with_no_source() const;
  void name_entry(LogEntry& entry, const std::optional<std::string>& of_sources) const;
  bool repeats_newest(const LogEntry& base, const LogEntry& entry) const;
  std::optional<PublishReport> as_revert(const LogEntry& restored);
  std::optional<PublishReport> as_delta(const LogEntry& base);
  void check_stored(const LogEntry& base);
  void bring_copy_to(const LogEntry& entry);
  EarlierVersion earlier_version(std::vector<std::string>& lost);
  std::optional<PublishReport> conclude(const EntryWriter& writer, ChangeReport changes,
                                        const std::vector<StoredObject>& parts = {});
  void check_parts_may_follow(const LogEntry& base, const PartSet& parts) const;
  bool assemble_snapshot(const LogEntry& base, const PartSet& parts, const Plan& plan, EntryWriter& writer);

  Operation& operation_;
  const std::shared_ptr<Channel>& channel_;
  const Publication& publication_;
  const PublishOptions& options_;
  PublisherMemory& memory_;
  const LogEnd<LogEntry>& end_;
  bool is_misfit_ = false;
  std::optional<std::string> damage_;
};

/// Fails if a version's name is that of a tag.
void check_is_no_tag(Channel& channel, const std::string& version);

}  // namespace pt2kit
