#pragma once

#include "formats/channel/channel_writer.h"
#include "formats/channel/snapshot.h"
#include "lib/channel/weight_copy.h"
#include "lib/open/open_target.h"
#include "pt2kit/channel.h"

namespace pt2kit {

/// A file of a snapshot, and how to write it.
struct SnapshotFile {
  std::string name;
  std::function<void(const OutputFile&)> write;
};

SnapshotFile copied_file(std::string name, const Bytes& content, Job& job);

/// The files of an archive, or the shards of a checkpoint, as they are. `target` must outlive the result.
std::vector<SnapshotFile> weight_files_of(Operation& operation, const OpenTarget& target, const std::string& version);

struct WrittenSnapshot {
  StoredObject manifest;
  uint64_t bytes = 0;
};

WrittenSnapshot write_snapshot(Batch& batch, const std::vector<SnapshotFile>& files, Job& job);
/// Writes the version of the last of some entries, from the snapshot of the first. If a `copy` holds that version's
/// weights, only the snapshot's other content is read.
WrittenSnapshot write_new_snapshot(Operation& operation, const std::shared_ptr<Channel>& channel,
                                   std::vector<LogEntry> entries, Batch& batch, const WeightCopy* copy = nullptr);

}  // namespace pt2kit
