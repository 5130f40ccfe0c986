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
    std::byte* address = chunk.values + chunk.word_of(i) * sizeof(T);
    const T stepped = after_step(load<T>(address), load<T>(chunk.steps + i * sizeof(T)), floating);
    std::memcpy(address, &stepped, sizeof(T));
  }
}

template <typename T>
void step_every_word(const ListedSteps list, bool floating, StepTally& tally) {
  T* const words = reinterpret_cast<T*>(list.steps);
  for (size_t i = 0; i < list.count; ++i)
    words[i] = after_step(load<T>(list.values + i * sizeof(T)), words[i], floating);
  const auto sum = [&](const std::byte* side) {
    return vector_kernels().sum_tensor_terms(sizeof(T), side, list.count, static_cast<uint64_t>(list.first_position));
  };
  tally.checksum_change += sum(list.steps) - sum(list.values);
}

/// Each word is a miss in the cache, so later words are prefetched, and both checksums are summed during the wait.
template <typename T>
void step_listed_words(const ListedSteps list, bool floating, StepTally& tally) {
  constexpr size_t kAhead = 64;
  constexpr int kReadOnce = 0;  // The locality of a prefetch whose line need not stay in the cache.
  T* const words = reinterpret_cast<T*>(list.steps);
  uint64_t checksum_change = 0;
  uint64_t memory_change = 0;
  for (size_t i = 0; i < list.count; ++i) {
    __builtin_prefetch(list.values + list.positions[std::min(i + kAhead, list.count - 1)] * sizeof(T), 0, kReadOnce);
    const std::byte* const address = list.values + list.positions[i] * sizeof(T);
    const T before = load<T>(address);
    const T after = words[i] = after_step(before, words[i], floating);
    const auto position = static_cast<uint64_t>(list.first_position + list.positions[i]);
    checksum_change += tensor_checksum_term(position, after) - tensor_checksum_term(position, before);
    memory_change += memory_checksum_term(address, after) - memory_checksum_term(address, before);
  }
  tally.checksum_change += checksum_change;
  tally.memory_change += memory_change;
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
    const auto step = list.positions == nullptr ? step_every_word<T> : step_listed_words<T>;
    step(list, is_floating(word), tally);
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
