#pragma once

#include "lib/open/checkpoint_target.h"
#include "lib/plan/plan.h"
#include "lib/sink/part_writer.h"

namespace pt2kit {

/// The content of each shard with the plan's edits, and with no version in its header.
std::vector<PartRun> shard_runs(const Checkpoint& checkpoint, const Plan& plan);

/// Writes a checkpoint anew with the plan's edits: a file, or a folder with all its other files. Returns the size.
uint64_t write_changed_checkpoint(Operation& operation, const Checkpoint& checkpoint, const Plan& plan,
                                  const Path& output);

/// Gets ready for an undo at `undo`, which may lie in the folder that is written. Refuses an undo that would be taken
/// for a shard.
void make_room_for_undo(Operation& operation, const Checkpoint& checkpoint, const Path& output, const Path& undo);

}  // namespace pt2kit
