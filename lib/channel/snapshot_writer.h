#pragma once

#include "formats/channel/channel_writer.h"
#include "formats/channel/snapshot.h"
#include "lib/channel/weight_copy.h"
#include "lib/open/open_target.h"
#include "lib/plan/plan.h"
#include "pt2kit/channel.h"

namespace pt2kit {

/// A file of a snapshot, and how to write it.
struct SnapshotFile {
  std::string name;
  std::function<void(const OutputFile&)> write;
  /// The file's bytes, if they lie ready in a local file. They can then be uploaded with no copy.
  Bytes ready = {};
  /// The tensors that follow those bytes, if ranks have written them.
  std::shared_ptr<const Snapshot::Assembly> assembly = {};
};

SnapshotFile copied_file(std::string name, const Bytes& content, Job& job);

/// The files of an archive, or the shards of a checkpoint, as a plan leaves them. `target` and `plan` must outlive the
/// result.
std::vector<SnapshotFile> weight_files_of(Operation& operation, const OpenTarget& target, Plan& plan,
                                          const std::string& version);

/// Adds the files of a version that hold no weights, as a plan leaves them. The version was opened from its channel.
void add_other_files(Operation& operation, const OpenTarget& target, const Plan& plan,
                     std::vector<SnapshotFile>& files);

/// Writes a file as an object, with its hashes.
Snapshot::Member write_member(const std::string& object, const SnapshotFile& file, Batch& batch, Job& job);

struct WrittenSnapshot {
  StoredObject manifest;
  uint64_t bytes = 0;
};

WrittenSnapshot write_snapshot(Batch& batch, const std::vector<SnapshotFile>& files, Job& job);
/// Writes all the files of a version that was opened from its channel, as a plan leaves them.
WrittenSnapshot write_snapshot(Operation& operation, const OpenTarget& target, Plan& plan, const std::string& version,
                               Batch& batch);
/// Writes the version of an entry. If a `copy` holds that version's weights, only the other content is read.
WrittenSnapshot write_new_snapshot(Operation& operation, const std::shared_ptr<Channel>& channel, const LogEntry& entry,
                                   Batch& batch, const WeightCopy* copy = nullptr);

/// Writes the files that differ from a snapshot's, once `changes` follow those of the manifest `earlier`.
StoredObject write_changed_files(const Channel& channel, const std::optional<StoredObject>& earlier,
                                 const std::map<std::string, FileChange>& changes, Batch& batch, Job& job);

}  // namespace pt2kit
