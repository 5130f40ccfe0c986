#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <vector>
#include "pt2kit/changes.h"
#include "pt2kit/error.h"
#include "pt2kit/execution.h"

namespace pt2kit {

struct PullOptions {
  /// The version or the tag to pull. An empty text means the newest version.
  std::string at = {};
  /// A command for /bin/sh, with PT2_VERSION and PT2_DEST in its environment. It is run at each pull until it has
  /// succeeded for the replica's version.
  std::string exec = {};
  /// The descriptor that gets the command's standard output.
  int exec_output = 1;
  /// The command is ended after this long. There is no limit if it is 0.
  double exec_timeout_seconds = 0;
  /// Changes the replica's own files, at the cost of the change. A program that has them open sees them change.
  bool in_place = false;
  /// A file that is replaced with the replica's status, as JSON, whenever that changes.
  std::filesystem::path status_file = {};
  /// The name under which the same status is written into the channel, for `status`.
  std::string report = {};
};

struct PullReport {
  std::string version;
  std::optional<std::string> previous_version;
  std::string way;  // "snapshot", "deltas", or "none" if the replica was that version already.
  uint64_t bytes_read = 0;
  std::optional<int> exec_status;
  std::vector<std::string> warnings;

  bool changed() const { return way != "none"; }
};

/// Makes `replica` a version of the channel, all or nothing. `replica` must be new, an empty folder, or a replica of
/// that channel.
PT2KIT_API PullReport pull(const std::filesystem::path& channel, const std::filesystem::path& replica,
                           const PullOptions& options = {}, const Execution& execution = {});

struct FollowOptions : PullOptions {
  double interval_seconds = 1;
  /// This is called after the first pull, and after each later pull that changed the weights or ran the command.
  std::function<void(const PullReport&)> on_pull = {};
  /// This is called for a failure that may pass, unless it repeats the last failure.
  std::function<void(const Error&)> on_outage = {};
  /// This is called when such a failure has passed.
  std::function<void()> on_recovery = {};
  /// This is called where `exec` is run, before it. If it throws an `Error` it is tried again, as `exec` is.
  std::function<void(const PullReport&)> on_update = {};
};

/// Pulls each new version, or each move of a tag. It throws when it is cancelled, or on a failure that waiting cannot
/// mend.
[[noreturn]] PT2KIT_API void follow(const std::filesystem::path& channel, const std::filesystem::path& replica,
                                    const FollowOptions& options = {}, const Execution& execution = {});

/// What one replica has last reported to its channel.
struct ReplicaReport {
  std::string name;
  std::optional<std::string> version;
  std::optional<std::string> follows;  // A tag or a version. It is empty for the newest version.
  /// "current", "starting", "behind", "failing", or "silent" for a follower whose report is overdue.
  std::string state;
  std::optional<std::string> error;
  std::optional<std::string> last_contact;  // The time, as "2026-01-31T12:00:00.000Z".
};

struct StatusOptions {
  /// The replicas whose reports are removed first.
  std::vector<std::string> forget = {};
};

struct StatusReport {
  std::string version;  // The channel's newest version.
  std::vector<ReplicaReport> replicas;
  bool passed = true;  // Whether every replica is current.
};

PT2KIT_API StatusReport status(const std::filesystem::path& channel, const StatusOptions& options = {},
                               const Execution& execution = {});

}  // namespace pt2kit
