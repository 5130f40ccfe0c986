#pragma once

#include "formats/target/target.h"
#include "lib/edit/draft.h"
#include "pt2kit/changes.h"

namespace pt2kit {

/// What a `PreparedDelta` is.
struct StagedDelta {
  std::weak_ptr<void> owner;
  uint64_t generation = 0;
  Notes notes;
  ChangeReport report;
  /// What the commit does to the expected values of each storage that it changes.
  std::map<size_t, ChecksumUpdate> checksums;
  std::map<size_t, ChunkHashes> chunk_hashes;
  std::map<MemorySpace*, DraftSet> drafts;
  /// One for each space. The host's is last, so that it writes once the GPUs have waited for all readers.
  std::vector<std::unique_ptr<Commit>> commits;

  bool is_idle = false;  // A pull that found nothing new, whose commit does not even pause the readers.

  /// Gives the staging back.
  void drop_writes() {
    commits.clear();
    drafts.clear();
  }
};

}  // namespace pt2kit
