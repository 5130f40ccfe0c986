#pragma once

#include "lib/channel/snapshot_writer.h"
#include "lib/sink/sink.h"

namespace pt2kit {

/// A snapshot is due before a new reader would have to fetch more than twice the model, or too many deltas. `patience`
/// scales the bytes of deltas that are borne, and if it is under 1 their number too.
bool is_snapshot_due(Channel& channel, const LogEntry& next, double patience = 1);

/// The objects of one entry, and the record that publishes them.
class EntryWriter {
 public:
  /// With no channel it is a dry run.
  EntryWriter(Channel* channel, LogEntry next);

  /// Gives the entry its delta, and writes the files that change with it.
  void set_delta(StoredObject delta, const Channel& channel, const std::map<std::string, FileChange>& files, Job& job);
  void set_snapshot(const WrittenSnapshot& snapshot);
  /// Writes the record, once every object is written. It does nothing if another publisher has taken the entry's
  /// number.
  void commit(std::vector<std::string>& warnings);
  /// Ends the attempt with no entry, since the newest entry says the same.
  void stand_on(const LogEntry& newest);
  bool is_published() const { return state_ == State::published; }
  /// The report of the publish, or nothing if another publisher came first.
  std::optional<PublishReport> report(ChangeReport changes) const;

  LogEntry entry;
  Batch batch;
  uint64_t values_changed = 0;

 private:
  enum class State : uint8_t { open, published, rehearsed, needless };

  State state_ = State::open;
};

/// Writes what a plan changes in a version of a channel as a delta, and commits that as the next entry.
class ChannelSink final : public Sink {
 public:
  /// `base` is the plan's source. If the publisher has a `copy`, that holds it, and ends as the version that the
  /// channel then has, or is dropped.
  ChannelSink(std::shared_ptr<Channel> channel, const LogEntry& base, EntryWriter& writer,
              std::optional<WeightCopy>& copy);
  ~ChannelSink() override;

  void run(Operation& operation, Plan& plan) override;

  /// Whether to write a snapshot even if none is due.
  bool needs_snapshot = false;
  /// Whether the entry would only repeat the newest if nothing changes.
  bool repeats_base = false;

 private:
  enum class CopyState : uint8_t { old_values, changing, new_values };

  void write_delta(const Plan& plan, Job& job);
  void commit(Operation& operation, Plan& plan);
  std::shared_ptr<PackedDelta> read_back() const;

  std::shared_ptr<Channel> channel_;
  const LogEntry& base_;
  EntryWriter& writer_;
  std::optional<WeightCopy>& copy_;
  CopyState copy_state_ = CopyState::old_values;
  unsigned threads_ = 1;
  std::unique_ptr<OutputFile> file_;
  Bytes delta_;
};

/// Writes a version whole, as a plan leaves it, and commits that as the next entry.
class SnapshotSink final : public Sink {
 public:
  SnapshotSink(const OpenTarget& target, EntryWriter& writer) : target_(target), writer_(writer) {}

  void run(Operation& operation, Plan& plan) override;

 private:
  const OpenTarget& target_;
  EntryWriter& writer_;
};

}  // namespace pt2kit
