#pragma once

#include "formats/target/target.h"
#include "lib/edit/staged_tile.h"
#include "pt2kit/changes.h"

namespace pt2kit {

/// The state behind a `PreparedDelta`.
struct StagedDelta {
  std::weak_ptr<void> owner;
  uint64_t generation = 0;
  Provenance provenance;
  ChangeReport report;
  /// What the commit does to the expected values of each storage that it changes.
  std::map<size_t, ChecksumUpdate> checksums;
  std::map<size_t, ChunkHashes> chunk_hashes;
  std::map<MemorySpace*, StagedTiles> tiles;
  /// There is a commit for each space. The host's comes last, so that it writes once the GPUs have waited for all
  /// readers.
  std::vector<std::unique_ptr<Commit>> commits;

  bool is_idle = false;  // Whether this is a pull that found nothing new. Its commit does not even pause the readers.
  // A pull records the entry that it reaches, and how.
  uint64_t entry = 0;
  std::string way = "none";
  uint64_t bytes_read = 0;

  /// Gives the staging back.
  void drop_writes() {
    commits.clear();
    tiles.clear();
  }
};

}  // namespace pt2kit
