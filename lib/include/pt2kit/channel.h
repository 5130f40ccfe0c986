#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>
#include "pt2kit/apply_delta.h"
#include "pt2kit/changes.h"
#include "pt2kit/execution.h"

namespace pt2kit {

// A channel is the history of one model, in a folder or under s3://. It can also be read from http:// and https://.

struct PublishOptions : ValueRules {
  /// Casts the floating tensors of the first version, which must be a checkpoint. Later versions take the channel's
  /// dtypes.
  std::string dtype = {};
  std::string model = {};
  NameRules names = {};
  bool ignore_unknown = false;
  /// Keeps the newest weights in memory, so that the next version is made without reading the channel's weights.
  bool keep_copy = true;
  /// The limit works as in `DeltaOptions`. A revert is not judged.
  std::optional<double> max_change = {};
  /// Globs for files of the first version's folder that are published although no loader is known to read them.
  std::vector<std::string> include = {};
};

struct PublishReport : ChangeReport {
  std::string version;
  uint64_t number = 0;  // The number of the version's entry, from 1.
  uint64_t delta_bytes = 0;
  uint64_t snapshot_bytes = 0;  // The size is 0 unless the publish wrote a snapshot.
  uint64_t values_changed = 0;
};

class PublisherState;

/// Adds versions to a channel, each whole or not at all. Any thread may call a publisher, and any number of publishers
/// may race. An empty `version` means the version that the delta names, or else the entry's number.
class PT2KIT_API Publisher {
 public:
  explicit Publisher(const std::filesystem::path& channel, const PublishOptions& options = {});

  /// Publishes a source that has all the weights: an archive, a checkpoint or `LentTensors`. The first source begins
  /// the channel.
  PublishReport publish(const std::filesystem::path& source, const std::string& version = {},
                        const Execution& execution = {});
  /// Publishes deltas of any form, which must apply to the newest version.
  PublishReport publish_delta(const DeltaPaths& deltas, const std::string& version = {},
                              const Execution& execution = {});
  /// Publishes deltas on top of any version that is kept. A LoRA is added to the current weights, so use this to switch
  /// adapters.
  PublishReport publish_delta_on(const std::string& old_version, const DeltaPaths& deltas,
                                 const std::string& version = {}, const Execution& execution = {});
  /// Publishes a new version with the weights of an old version.
  PublishReport revert(const std::string& old_version, const std::string& version = {},
                       const Execution& execution = {});

 private:
  std::shared_ptr<PublisherState> state_;
};

struct PullOptions {
  /// The version to pull. An empty text means the newest.
  std::string at = {};
  /// A command for /bin/sh, run if the replica changed, with PT2_VERSION and PT2_DEST in its environment.
  std::string exec = {};
  /// The descriptor that gets the command's standard output.
  int exec_output = 1;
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
  /// This is called after the first pull, and after each later pull that changed the replica.
  std::function<void(const PullReport&)> on_pull = {};
  /// This is called for a failure that may pass, unless it repeats the last failure.
  std::function<void(const Error&)> on_outage = {};
};

/// Pulls each new version. It throws when it is cancelled, or on a failure that waiting cannot mend.
[[noreturn]] PT2KIT_API void follow(const std::filesystem::path& channel, const std::filesystem::path& replica,
                                    const FollowOptions& options = {}, const Execution& execution = {});

struct PruneOptions {
  uint64_t keep = 0;
  /// An object is deleted only once it has been unneeded for this long.
  double grace_seconds = 3600;
};

struct PruneReport {
  uint64_t versions_kept = 0;
  uint64_t versions_dropped = 0;
  std::string oldest_version;
  uint64_t bytes_written = 0;  // The size of the snapshot that the prune wrote.
  uint64_t objects_deleted = 0;
  uint64_t bytes_deleted = 0;
  uint64_t bytes_waiting = 0;  // The bytes that wait for the grace period to pass.
  std::vector<std::string> warnings;
};

PT2KIT_API PruneReport prune(const std::filesystem::path& channel, const PruneOptions& options,
                             const Execution& execution = {});

}  // namespace pt2kit
