#include "lib/edit/packed_edit.h"

#include <algorithm>

#include "formats/support/fail.h"
#include "lib/edit/draft.h"

namespace pt2kit {

std::span<const PackedChunk> PackedEdit::records_of(Range range) const {
  return std::span(tensor_.chunks)
      .subspan(static_cast<size_t>(range.first / kChunkElements),
               static_cast<size_t>(divide_up(range.count, kChunkElements)));
}

EditTally PackedEdit::judge(const StepTally& steps) const {
  if (steps.wrong_results > 0) delta_->fail_decoding(tensor_, "a chunk does not give the result that it names");
  return {.cast = {.nan = steps.new_nans,
                   .infinite = steps.new_infinities,
                   .positive_infinite = steps.new_positive_infinities},
          .base_chunks = steps.base_chunks,
          .result_chunks = steps.result_chunks,
          .foreign_chunks = steps.foreign_chunks};
}

void PackedEdit::apply(Range range, std::byte* values, EditTally& tally) const {
  tally.merge(judge(delta_->apply(tensor_, range, values)));
}

void PackedEdit::apply_to(Draft& draft, Range range, Outcome& outcome) const {
  std::vector<DecodedChunk> chunks;
  for (const Range chunk : cut(range, kChunkElements)) chunks.push_back(delta_->decode(tensor_, chunk));
  draft.take_steps(records_of(range), chunks, [this, &outcome](const StepTally& steps) { outcome.add(judge(steps)); });
}

bool PackedEdit::same_as(const Edit& other) const {
  const auto* packed = dynamic_cast<const PackedEdit*>(&other);
  return packed != nullptr &&
         std::ranges::equal(tensor_.chunks, packed->tensor_.chunks, [](const PackedChunk& a, const PackedChunk& b) {
           return a.base_hash == b.base_hash && a.result_hash == b.result_hash;
         });
}

}  // namespace pt2kit
