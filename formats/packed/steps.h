#pragma once

// What the steps of a packed delta do to a chunk. The CPU and the GPU's kernel share these rules.

#include "formats/numeric/checksums.h"

namespace pt2kit {

template <typename T>
PT2KIT_HOST_DEVICE T spread_sign(T word) {
  return static_cast<T>(T{0} - static_cast<T>(word >> (sizeof(T) * 8 - 1)));
}

/// Maps the bits of floats to integers in the same order, so that neighbours across zero are near. The map is its own
/// inverse.
template <typename T>
PT2KIT_HOST_DEVICE T in_order(T word, bool floating) {
  return floating ? static_cast<T>(word ^ (spread_sign(word) >> 1)) : word;
}

/// The distance from one word to another, zigzag-coded so that a short distance in either direction is a small number.
template <typename T>
PT2KIT_HOST_DEVICE T step_between(T before, T after, bool floating) {
  const auto distance = static_cast<T>(in_order(after, floating) - in_order(before, floating));
  return static_cast<T>(static_cast<T>(distance << 1) ^ spread_sign(distance));
}

template <typename T>
PT2KIT_HOST_DEVICE T after_step(T word, T step, bool floating) {
  const auto distance = static_cast<T>((step >> 1) ^ static_cast<T>(T{0} - (step & 1)));
  return in_order(static_cast<T>(in_order(word, floating) + distance), floating);
}

/// One chunk's present values, its decoded steps and its hashes. The values and the steps lie in one memory space.
struct ChunkSteps {
  std::byte* values = nullptr;
  const uint32_t* positions = nullptr;  // The positions are null if there is a step for each word from the first on.
  const std::byte* steps = nullptr;
  uint32_t first_position = 0;  // The number that `positions` uses for the first word.
  uint32_t word_count = 0;
  uint32_t step_count = 0;
  uint64_t base_hash = 0;
  uint64_t result_hash = 0;
  /// If this is not 0, the chunk has no hashes of its own. Its hash times this factor is added to the tally's digest.
  uint64_t digest_factor = 0;
  /// A stream leaves the values as they are, and writes a word for each step here. This may be the steps' own memory.
  std::byte* words = nullptr;

  PT2KIT_HOST_DEVICE size_t word_of(size_t step) const {
    return positions != nullptr ? positions[step] - first_position : step;
  }
  PT2KIT_HOST_DEVICE bool changes_values() const { return step_count > 0 || base_hash != result_hash; }
};

/// What the steps of a packed delta found and did.
struct StepTally {
  // The chunks that had the hash of the delta's base, the hash of its result, and neither.
  uint64_t base_chunks = 0;
  uint64_t result_chunks = 0;
  uint64_t foreign_chunks = 0;
  uint64_t wrong_results = 0;
  uint64_t digest = 0;
  /// How far listed steps moved the tensor's checksum.
  uint64_t checksum_change = 0;
  /// How far the new words will move the memory checksum. Only steps that are listed with their positions count.
  uint64_t memory_change = 0;
  uint64_t new_nans = 0;
  uint64_t new_infinities = 0;  // The new infinities of either sign.
  uint64_t new_positive_infinities = 0;

  /// Counts a word that a step has made a NaN or an infinity.
  template <typename T>
  PT2KIT_HOST_DEVICE void count_if_spoiled(T before, T after, NumberFormat format) {
    const double value = to_double(after, format);
    if (before == after || is_finite(value)) return;
    if (is_nan(value)) {
      new_nans += is_nan(to_double(before, format)) ? 0 : 1;
    } else {
      ++new_infinities;
      new_positive_infinities += value > 0 ? 1 : 0;
    }
  }
};

/// Takes the steps only if the values have the hash of the base. `word` is a real dtype.
void take_steps(DType word, const ChunkSteps& chunk, StepTally& tally);

/// Steps for some words of a row-major tensor in the host's memory.
struct ListedSteps {
  const std::byte* values = nullptr;    // The word that `positions` calls 0.
  const uint32_t* positions = nullptr;  // The positions are null if there is a step for each word from the first on.
  std::byte* steps = nullptr;
  size_t count = 0;
  int64_t first_position = 0;  // Where the word at `values` lies in the tensor.
};

/// Replaces each step with the word that it leads to. It reads only the words that take a step, and writes none.
void turn_steps_into_words(DType word, const ListedSteps& list, StepTally& tally);

}  // namespace pt2kit
