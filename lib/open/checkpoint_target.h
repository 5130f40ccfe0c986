#pragma once

#include "formats/checkpoint/version_file.h"
#include "formats/packed/carried_files.h"
#include "formats/target/target.h"
#include "lib/open/location.h"

namespace pt2kit {

/// A checkpoint as a target: its main model and its components, with no graph.
struct Checkpoint : Target {
  struct Shard {
    std::string name;  // The shard's name below the folder of `lead`.
    Bytes bytes;
    std::optional<uint32_t> crc = {};  // The CRC is known if a version is recorded.
  };

  /// The checkpoint's index, its first file, or the list of its components. This file takes the lock, and the journal
  /// and the version file lie beside it.
  Path lead;
  /// Whether the checkpoint was named by its folder or index, so that the folder's other files belong to it.
  bool is_folder = false;
  /// The `entry` of a storage is an index of this list. The list is empty unless every tensor lies whole in a
  /// safetensors file.
  std::vector<Shard> shards;
  /// The keys of the checkpoint's metadata that name a version, and so must be removed when the weights change.
  std::vector<std::string> version_keys;
  std::vector<Doubt> doubts;
  std::vector<Component> components;

  /// The files that hold or index the tensors.
  std::set<std::string> weight_files() const;
  /// The version file for a result with this provenance. Nothing if the provenance says nothing of the values. A shard
  /// that `files` removes is not recorded.
  std::optional<VersionFile> version_file(const Provenance& result, const std::vector<uint32_t>& crcs,
                                          const std::map<std::string, FileChange>& files) const;
};

/// Whether a location holds no archive, and may be a checkpoint. It takes no lock.
bool looks_like_checkpoint(const Location& location, const InputFiles& files);
/// The file to lock before `describe_checkpoint`. Empty for tensors in memory.
Path lead_of(Operation& operation, const Location& location);
/// The tensors of a set as a target. `lead` is its leading file, if it is to be written.
Checkpoint checkpoint_of(const TensorSet& set, const Path& lead = {});

/// Describes a checkpoint. This reads no weights, and not yet the version.
Checkpoint describe_checkpoint(Operation& operation, Location& location, const std::string& key);

/// The adapters that a set's metadata says are merged into its weights.
MergedAdapters adapters_in(const TensorSet& set);
/// The version file beside a checkpoint's leading file, if there is one.
std::optional<VersionFile> read_version_file(Operation& operation, const Path& lead);

/// How far the files are checked against the CRCs that were recorded with their version.
enum class Scrutiny : uint8_t { sizes, unstamped_files, all_files };
/// Sets the checkpoint's provenance. If the files no longer match the recorded version, the version is dropped with a
/// warning. A file that differs though nothing has written to it is damaged.
void read_version(Operation& operation, Checkpoint& checkpoint, Scrutiny scrutiny);

}  // namespace pt2kit
