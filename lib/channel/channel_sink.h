#pragma once

#include "lib/channel/snapshot_writer.h"
#include "lib/sink/sink.h"

namespace pt2kit {

/// The objects of one entry, and the record that publishes them.
class EntryWriter {
 public:
  EntryWriter(Channel& channel, LogEntry next)
      : entry(std::move(next)), batch(channel, Batch::Kind::entry, entry.number) {}

  void set_snapshot(const WrittenSnapshot& snapshot);
  /// Writes the record, once every object is written. It does nothing if another publisher has taken the entry's
  /// number.
  void commit(std::vector<std::string>& warnings);
  bool is_committed() const { return is_committed_; }
  /// The report of the publish, or nothing if the entry was not committed.
  std::optional<PublishReport> report(ChangeReport changes) const;

  LogEntry entry;
  Batch batch;
  uint64_t values_changed = 0;

 private:
  bool is_committed_ = false;
};

/// Writes what a plan changes in a channel's newest version as a delta, and commits that as the next entry.
class ChannelSink final : public Sink {
 public:
  /// If the publisher has a `copy`, that is the plan's source. The copy ends as the version that the channel then has,
  /// or is dropped.
  ChannelSink(std::shared_ptr<Channel> channel, LogEntry last, LogEntry next, std::optional<WeightCopy>& copy);
  ~ChannelSink() override;

  void run(Operation& operation, Plan& plan) override;
  /// The report of the publish, or nothing if another publisher came first.
  std::optional<PublishReport> report(ChangeReport changes) const { return writer_.report(std::move(changes)); }

 private:
  enum class CopyState : uint8_t { old_values, changing, new_values };

  void write_delta(const Plan& plan, Job& job);
  void commit(Operation& operation, Plan& plan);
  std::shared_ptr<PackedDelta> read_back() const;

  std::shared_ptr<Channel> channel_;
  LogEntry last_;
  EntryWriter writer_;
  std::optional<WeightCopy>& copy_;
  CopyState copy_state_ = CopyState::old_values;
  unsigned threads_ = 1;
  std::unique_ptr<OutputFile> file_;
  Bytes delta_;
};

}  // namespace pt2kit
