#include "lib/edit/edit.h"

#include "formats/support/fail.h"
#include "lib/edit/staged_tile.h"

namespace pt2kit {

void EditTally::merge(const EditTally& other) {
  cast.merge(other.cast);
  conflicts += other.conflicts;

  base_chunks += other.base_chunks;
  result_chunks += other.result_chunks;
  foreign_chunks += other.foreign_chunks;
  unchecked_chunks += other.unchecked_chunks;
  checksum_error += other.checksum_error;
  digest += other.digest;
  digested_chunks += other.digested_chunks;
  erased += other.erased;
}

void Outcome::add(const EditTally& tally) {
  const std::lock_guard lock(mutex_);
  tally_.merge(tally);
}

void Edit::apply_to(StagedTile& staged, Range range, Outcome& outcome) const {
  EditTally tally;
  staged.make_on_host(!overwrites_all(), [&](std::byte* values) { apply(range, values, tally); });
  outcome.add(tally);
}

std::shared_ptr<const Edit> Edit::follow_hashes(const ChunkHashes& /*before*/, ChunkHashes& after) const {
  for (const Range range : touched(kChunkElements / 2).value_or(std::vector<Range>{{0, INT64_MAX}}))
    after.erase(after.lower_bound(range.first / kChunkElements),
                after.lower_bound(divide_up(range.end(), kChunkElements)));
  return nullptr;
}

}  // namespace pt2kit
