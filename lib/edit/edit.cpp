#include "lib/edit/edit.h"

#include "lib/edit/draft.h"

namespace pt2kit {

void EditTally::merge(const EditTally& other) {
  cast.merge(other.cast);
  conflicts += other.conflicts;

  base_chunks += other.base_chunks;
  result_chunks += other.result_chunks;
  foreign_chunks += other.foreign_chunks;
  erased += other.erased;
}

void Outcome::add(const EditTally& tally) {
  const std::lock_guard lock(mutex_);
  tally_.merge(tally);
}

void Edit::apply_to(Draft& draft, Range range, Outcome& outcome) const {
  EditTally tally;
  draft.make_on_host(!overwrites_all(), [&](std::byte* values) { apply(range, values, tally); });
  outcome.add(tally);
}

}  // namespace pt2kit
