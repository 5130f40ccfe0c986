#pragma once

#include "formats/journal/shard_update.h"
#include "lib/open/checkpoint_target.h"
#include "lib/sink/patch_set.h"

namespace pt2kit {

/// Changes a checkpoint where it lies. Constructing one runs the edits and touches nothing; `commit` then makes all the
/// changes or none.
class CheckpointUpdate {
 public:
  /// `lead` is the checkpoint's leading file, locked.
  CheckpointUpdate(const File& lead, const Checkpoint& checkpoint, const Plan& plan, Job& job);

  /// Returns the number of bytes changed.
  uint64_t commit(Operation& operation);

 private:
  /// The journal numbers the shards that the plan may change.
  PatchSet::Position position_in(size_t shard, uint64_t offset);
  void stage_headers(std::vector<uint32_t>& crc_changes);
  void stage_files(Operation& operation);
  void write_shards(Job& job);
  void stamp_shards() const;

  const File& lead_;
  const Checkpoint& checkpoint_;
  const std::map<std::string, FileChange>& files_;
  Path journal_path_;
  PatchSet patches_;
  ShardUpdate update_;
  std::map<size_t, uint32_t> numbers_;
  bool changes_provenance_;
};

}  // namespace pt2kit
