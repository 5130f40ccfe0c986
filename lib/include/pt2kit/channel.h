#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>
#include "pt2kit/apply_delta.h"
#include "pt2kit/changes.h"
#include "pt2kit/execution.h"
#include "pt2kit/pull.h"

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
  /// Globs for files of a source's folder that are published although no loader is known to read them.
  std::vector<std::string> include = {};
  /// A folder whose config, tokenizer and other files go with each version, for a source that has none.
  std::filesystem::path files = {};
};

/// What holds for one version alone. A plain text converts to this, as the version's name.
struct NewVersion {
  NewVersion(std::string given = {}) : name(std::move(given)) {}
  NewVersion(const char* given) : name(given) {}

  /// An empty name means the version that the delta or a first source names, or else the entry's number.
  std::string name;
  /// The publish fails as a conflict unless this version is the newest. An empty text demands nothing.
  std::string if_at = {};
  std::map<std::string, std::string> meta = {};
  /// Stores the whole weights. The source may then have other shapes and names than the channel.
  bool snapshot = false;
  /// Checks everything, and leaves the channel as it is.
  bool dry_run = false;
  /// Stores the whole weights beside the delta. Unlike `snapshot`, it takes no other shapes or names.
  bool adds_snapshot = false;
  /// Parts keep the channel's names and shapes even with `snapshot`, since no rank can tell alone whether they fit. If
  /// they are refused for that, this stores them as they are.
  bool afresh = false;
  /// A folder with the source's own config and other files, for a source that is only tensors. The publisher's `files`
  /// win over them, and a channel of an archive passes over them.
  std::filesystem::path source_files = {};
  /// For a part: the largest of all ranks' `PreparedPart::peaks`, one by one.
  std::vector<float> peaks = {};
};

struct PublishReport : ChangeReport {
  std::string version;
  uint64_t number = 0;  // The number of the version's entry, from 1.
  uint64_t delta_bytes = 0;
  uint64_t snapshot_bytes = 0;  // The size is 0 unless the publish wrote a snapshot.
  uint64_t values_changed = 0;  // A revert and a source that is stored whole are not compared, and give 0.
  /// False after a dry run, and if the newest version had this name and these weights already.
  bool published = false;
  /// Whether the ranks should prepare their next parts with `adds_snapshot`. If they never do, a later commit writes
  /// the snapshot by itself, which is slower.
  bool is_snapshot_due = false;
};

class PublisherState;
struct RankPart;

/// One rank's part of a version. It has been read, cast and checked, and waits in a temporary file.
class PT2KIT_API PreparedPart {
 public:
  /// What happened to the values that the rank holds.
  const ChangeReport& report() const;
  /// The largest magnitude that the rank holds under each global scale, such as NVFP4 has. If there are any, this part
  /// cannot be written: prepare it again with `NewVersion::peaks`.
  const std::vector<float>& peaks() const;

 private:
  friend class Publisher;
  [[gnu::visibility("hidden")]] explicit PreparedPart(std::shared_ptr<RankPart> part) : part_(std::move(part)) {}
  std::shared_ptr<RankPart> part_;
};

/// Adds versions to a channel, each whole or not at all. Any thread may call a publisher, and any number of publishers
/// may race.
class PT2KIT_API Publisher {
 public:
  explicit Publisher(const std::filesystem::path& channel, const PublishOptions& options = {});

  /// Publishes a source that has all the weights: an archive, a checkpoint or `LentTensors`. The first source begins
  /// the channel.
  PublishReport publish(const std::filesystem::path& source, const NewVersion& version = {},
                        const Execution& execution = {});
  /// Publishes deltas of any form, which must apply to the newest version.
  PublishReport publish_delta(const DeltaPaths& deltas, const NewVersion& version = {},
                              const Execution& execution = {});
  /// Publishes deltas on top of any version that is kept. A LoRA is added to the current weights, so use this to switch
  /// adapters.
  PublishReport publish_delta_on(const std::string& old_version, const DeltaPaths& deltas,
                                 const NewVersion& version = {}, const Execution& execution = {});
  /// Publishes a new version with the weights of an old version.
  PublishReport revert(const std::string& old_version, const NewVersion& version = {}, const Execution& execution = {});

  // A sharded trainer has one publisher on each rank, with the same options. Each rank prepares and writes a part, and
  // one rank commits them all. Every call for one version takes the same `NewVersion`.

  /// Compares the slices of some `LentTensors` with the channel's newest version. The publisher keeps only those slices
  /// of the weights. Each value of the model must be lent by exactly one rank.
  PreparedPart prepare_part(const std::filesystem::path& slices, const NewVersion& version = {},
                            const Execution& execution = {});
  /// Like `prepare_part`, on top of this publisher's last part, which need not be written yet. It never waits for the
  /// store, and returns nothing if it would have to: call `prepare_part` then, once the earlier parts are committed.
  std::optional<PreparedPart> prepare_next_part(const std::filesystem::path& slices, const NewVersion& version = {},
                                                const Execution& execution = {});
  /// Stores a part, and returns a short text that describes it. The version before it must have been committed.
  std::string write_part(const PreparedPart& part, const Execution& execution = {});
  /// Publishes the version that these descriptions make up. Fails unless they cover each weight exactly once.
  PublishReport commit_parts(const std::vector<std::string>& descriptions, const NewVersion& version = {},
                             const Execution& execution = {});

 private:
  std::shared_ptr<PublisherState> state_;
};

struct TagOptions {
  /// The version that the tag is to name. An empty text deletes the tag.
  std::string version = {};
  /// The move fails as a conflict unless the tag names this version now. An empty text demands nothing.
  std::string if_at = {};
  std::map<std::string, std::string> meta = {};
};

struct TagReport {
  std::optional<std::string> version;  // The version is empty if the tag was deleted.
  uint64_t number = 0;
  std::optional<std::string> previous_version;
  bool changed = false;
  std::vector<std::string> warnings;
};

/// Makes, moves or deletes a tag, in one step.
PT2KIT_API TagReport tag(const std::filesystem::path& channel, const std::string& name, const TagOptions& options,
                         const Execution& execution = {});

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
