#pragma once

#include "formats/channel/replica_status.h"
#include "lib/channel/channel_watch.h"
#include "pt2kit/pull.h"

namespace pt2kit {

/// Writes a replica's status to its status file and to its channel, whenever the status changes. A follower also writes
/// it again now and then, so that its silence means something.
class StatusWriter {
 public:
  /// `interval_seconds` is 0 for a single pull. The options and the watch must outlive the writer.
  StatusWriter(const PullOptions& options, const ChannelWatch& watch, double interval_seconds,
               const Execution& execution);

  bool is_wanted() const { return !options_.status_file.empty() || !options_.report.empty(); }
  bool is_failing() const { return status_.state == "failing"; }
  const std::string& entry_id() const { return status_.entry_id; }

  void record_contact() { status_.last_contact = time_now(); }
  void record_version(std::optional<std::string> version, std::string entry_id);
  /// Sets more members of the status file. The report to the channel lacks them, since its size is limited.
  void record_details(Json details);
  /// Returns why the status could not be written, if it could not. It is then tried again by the next call.
  std::optional<Error> write(const std::string& state, const std::optional<std::string>& error = {});
  /// Says that the follower has ended, so that it counts as silent at once.
  void write_last() noexcept;

 private:
  void write_file() const;
  void write_report(const Execution& execution) const;

  const PullOptions& options_;
  const ChannelWatch& watch_;
  double interval_seconds_;
  Execution execution_;
  ReplicaStatus status_;
  Json details_ = Json::object();
  bool is_written_ = false;
};

}  // namespace pt2kit
