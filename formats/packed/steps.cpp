#include "formats/packed/steps.h"

#include <algorithm>

#include "formats/numeric/cast.h"
#include "formats/packed/chunk_codec.h"

namespace pt2kit {

void take_steps_unchecked(DType word, const ChunkSteps& chunk) {
  with_word(size_of(word), [chunk, floating = is_floating(word)]<typename T>(T) {
    for (size_t i = 0; i < chunk.step_count; ++i) {
      std::byte* place = chunk.values + chunk.word_of(i) * sizeof(T);
      const T stepped = after_step(load<T>(place), load<T>(chunk.steps + i * sizeof(T)), floating);
      std::memcpy(place, &stepped, sizeof(T));
    }
  });
}

void take_steps(DType word, const ChunkSteps& chunk, StepTally& tally) {
  const ConstByteSpan values(chunk.values, bytes_of(chunk.word_count, word));
  const uint64_t found = hash_of(values);
  if (found != chunk.base_hash) ++(found == chunk.result_hash ? tally.result_chunks : tally.foreign_chunks);
  if (found != chunk.base_hash || !chunk.changes_values()) return;
  ++tally.base_chunks;
  const NonFinite before = count_non_finite(word, chunk.values, chunk.word_count);
  take_steps_unchecked(word, chunk);
  if (hash_of(values) != chunk.result_hash) ++tally.wrong_results;
  const NonFinite after = count_non_finite(word, chunk.values, chunk.word_count);
  tally.new_nans += std::max(after.nan, before.nan) - before.nan;
  tally.new_infinities += std::max(after.infinite, before.infinite) - before.infinite;
  tally.new_positive_infinities +=
      std::max(after.positive_infinite, before.positive_infinite) - before.positive_infinite;
}

}  // namespace pt2kit
