#pragma once

#include "formats/journal/journal.h"

namespace pt2kit {

enum class Recovery : uint8_t { not_needed, rolled_back, completed };

/// Leaves the journal's target wholly old or wholly new, and removes the journal. `target` is the archive, or the
/// checkpoint's leading file, locked. It may be interrupted and run again.
Recovery recover(const File& target, const Path& journal);

/// Whether the journal's update began on this archive and did not finish.
bool needs_rollback(const File& archive, const Path& journal);
/// Writes the signature that makes a zip loadable, or the one that marks an unfinished update, and syncs.
void set_end_signature(const File& archive, uint64_t offset, bool valid);

}  // namespace pt2kit
