#pragma once

#include "formats/checkpoint/version_file.h"
#include "formats/target/target.h"
#include "lib/open/location.h"

namespace pt2kit {

/// A checkpoint as a target: one model, with no graph.
struct Checkpoint : Target {
  struct Shard {
    std::string name;  // Below the folder of `lead`.
    Bytes bytes;
    std::optional<uint32_t> crc = {};  // Known if a version is recorded.
  };

  /// Its index or its first file. It is what is locked, and the journal and the version lie beside it.
  Path lead;
  /// Whether it was named by its folder or index, so that the folder's other files belong to it.
  bool is_folder = false;
  /// The `entry` of a storage is one of these. Empty unless every tensor lies whole in a safetensors file.
  std::vector<Shard> shards;
  /// The keys of its metadata that name a version, and so must go when the weights change.
  std::vector<std::string> version_keys;
  std::vector<Doubt> doubts;

  /// The record of a result that has these notes. Nothing if they say nothing of its values.
  std::optional<VersionFile> version_file(const Notes& result, const std::vector<uint32_t>& crcs) const;
};

/// Whether a location holds no archive, and may be a checkpoint. It takes no lock.
bool looks_like_checkpoint(const Location& location, const InputFiles& files);
/// The file to lock before `describe_checkpoint`. Empty for tensors in memory.
Path lead_of(Operation& operation, const Location& location);
/// The tensors of a set as a target. `lead` is its leading file, if it is to be written.
Checkpoint checkpoint_of(const TensorSet& set, const Path& lead = {});

/// Reads no weights, and not yet the version.
Checkpoint describe_checkpoint(Operation& operation, Location& location, const std::string& key);

/// The adapters that a set's metadata says are merged into its weights.
MergedAdapters adapters_in(const TensorSet& set);
/// The version file beside a checkpoint's leading file, if there is one.
std::optional<VersionFile> read_version_file(Operation& operation, const Path& lead);

/// How far the files are checked against the CRCs that were recorded with their version.
enum class Scrutiny : uint8_t { sizes, unstamped_files, all_files };
/// Sets the notes. If the files are no longer those that the version named, it drops that with a warning. One
/// that differs though nothing has written to it is damaged.
void read_version(Operation& operation, Checkpoint& checkpoint, Scrutiny scrutiny);

}  // namespace pt2kit
