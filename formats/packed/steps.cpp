#include "formats/packed/steps.h"

#include <algorithm>

#include "formats/numeric/cast.h"
#include "formats/numeric/vector_kernels.h"
#include "formats/packed/chunk_codec.h"

namespace pt2kit {
namespace {

template <typename T>
void step_in_place(const ChunkSteps chunk, bool floating) {
  for (size_t i = 0; i < chunk.step_count; ++i) {
    std::byte* place = chunk.values + chunk.word_of(i) * sizeof(T);
    const T stepped = after_step(load<T>(place), load<T>(chunk.steps + i * sizeof(T)), floating);
    std::memcpy(place, &stepped, sizeof(T));
  }
}

/// Returns the change of the tensor's checksum, as `step_listed_words` does.
template <typename T>
uint64_t step_every_word(const ListedSteps list, bool floating) {
  T* const words = reinterpret_cast<T*>(list.steps);
  for (size_t i = 0; i < list.count; ++i)
    words[i] = after_step(load<T>(list.values + i * sizeof(T)), words[i], floating);
  const auto sum = [&](const std::byte* side) {
    return vector_kernels().sum_tensor_terms(sizeof(T), side, list.count, static_cast<uint64_t>(list.first_position));
  };
  return sum(list.steps) - sum(list.values);
}

/// Each word is a miss in the cache, so the later words are asked for early.
template <typename T>
uint64_t step_listed_words(const ListedSteps list, bool floating) {
  constexpr size_t kAhead = 48;
  T* const words = reinterpret_cast<T*>(list.steps);
  uint64_t change = 0;
  for (size_t i = 0; i < list.count; ++i) {
    __builtin_prefetch(list.values + list.positions[std::min(i + kAhead, list.count - 1)] * sizeof(T));
    const T before = load<T>(list.values + list.positions[i] * sizeof(T));
    const T after = words[i] = after_step(before, words[i], floating);
    const auto position = static_cast<uint64_t>(list.first_position + list.positions[i]);
    change += tensor_checksum_term(position, after) - tensor_checksum_term(position, before);
  }
  return change;
}

}  // namespace

void take_steps(DType word, const ChunkSteps& chunk, StepTally& tally) {
  const ConstByteSpan values(chunk.values, bytes_of(chunk.word_count, word));
  const uint64_t found = hash_of(values);
  tally.digest += found * chunk.digest_factor;
  if (chunk.digest_factor != 0) return;
  if (found != chunk.base_hash) ++(found == chunk.result_hash ? tally.result_chunks : tally.foreign_chunks);
  if (found != chunk.base_hash || !chunk.changes_values()) return;
  ++tally.base_chunks;
  const NonFinite before = count_non_finite(word, chunk.values, chunk.word_count);
  with_word(size_of(word), [&]<typename T>(T) { step_in_place<T>(chunk, is_floating(word)); });
  if (hash_of(values) != chunk.result_hash) ++tally.wrong_results;
  const NonFinite after = count_non_finite(word, chunk.values, chunk.word_count);
  tally.new_nans += std::max(after.nan, before.nan) - before.nan;
  tally.new_infinities += std::max(after.infinite, before.infinite) - before.infinite;
  tally.new_positive_infinities +=
      std::max(after.positive_infinite, before.positive_infinite) - before.positive_infinite;
}

void turn_steps_into_words(DType word, const ListedSteps& list, StepTally& tally) {
  with_word(size_of(word), [&]<typename T>(T) {
    tally.checksum_change += list.positions == nullptr ? step_every_word<T>(list, is_floating(word))
                                                       : step_listed_words<T>(list, is_floating(word));
    const NonFinite found = count_non_finite(word, list.steps, list.count);
    if (found.nan + found.infinite == 0) return;
    for (size_t i = 0; i < list.count; ++i) {
      const size_t position = list.positions == nullptr ? i : list.positions[i];
      tally.count_if_spoiled(load<T>(list.values + position * sizeof(T)), load<T>(list.steps + i * sizeof(T)),
                             info(word).format);
    }
  });
}

}  // namespace pt2kit
