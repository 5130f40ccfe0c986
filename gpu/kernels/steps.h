#pragma once

#include "formats/packed/steps.h"
#include "gpu/kernels/hash.h"

// NOLINTBEGIN(modernize-avoid-c-arrays): std::array is not usable in device code.
namespace pt2kit {

/// Each block does to one chunk what `take_steps` does.
struct StepsKernel {
  static constexpr uint32_t kMostChunks = 16;

  /// The values that are not finite, among the words that take a step.
  struct Counts {
    uint32_t nans, infinities, positive_infinities;

    PT2KIT_HOST_DEVICE void count(double value) {
      if (is_finite(value)) return;
      atomic_add(is_nan(value) ? &nans : &infinities, 1U);
      if (value > 0) atomic_add(&positive_infinities, 1U);
    }
  };

  struct Shared {
    BlockHasher hasher;
    Counts before, after;
  };

  ChunkSteps chunks[kMostChunks];
  NumberFormat format;
  StepTally* tally;
  HashSecret secret;

  template <typename Block>
  PT2KIT_HOST_DEVICE void run(const Block& block, Shared& shared) const {
    const ChunkSteps chunk = chunks[block.index];
    const uint32_t size = chunk.word_count * format.bytes;
    shared.hasher.start(block, secret);
    const uint64_t found = shared.hasher.hash(block, chunk.values, size);
    block.each([&](uint32_t thread) {
      if (thread != 0) return;
      shared.before = shared.after = {};
      if (found != chunk.base_hash)
        atomic_add(found == chunk.result_hash ? &tally->result_chunks : &tally->foreign_chunks, uint64_t{1});
    });
    if (found != chunk.base_hash || !chunk.changes_values()) return;
    block.each([&](uint32_t thread) {
      with_word(format.bytes, [&](auto word) { step_words<decltype(word)>(chunk, thread, shared); });
    });
    const uint64_t result = shared.hasher.hash(block, chunk.values, size);
    block.each([&](uint32_t thread) {
      if (thread != 0) return;
      atomic_add(&tally->base_chunks, uint64_t{1});
      if (result != chunk.result_hash) atomic_add(&tally->wrong_results, uint64_t{1});
      add_growth(&tally->new_nans, shared.before.nans, shared.after.nans);
      add_growth(&tally->new_infinities, shared.before.infinities, shared.after.infinities);
      add_growth(&tally->new_positive_infinities, shared.before.positive_infinities, shared.after.positive_infinities);
    });
  }

  static PT2KIT_HOST_DEVICE void add_growth(uint64_t* total, uint32_t before, uint32_t after) {
    if (after > before) atomic_add(total, uint64_t{after - before});
  }

  template <typename T>
  PT2KIT_HOST_DEVICE void step_words(const ChunkSteps& chunk, uint32_t thread, Shared& shared) const {
    PT2KIT_DO_NOT_UNROLL
    for (uint32_t i = thread; i < chunk.step_count; i += kBlockThreads) {
      T* place = reinterpret_cast<T*>(chunk.values) + chunk.word_of(i);
      const T before = *place;
      const T after = after_step(before, reinterpret_cast<const T*>(chunk.steps)[i], is_float_format(format));
      *place = after;
      shared.before.count(to_double(before, format));
      shared.after.count(to_double(after, format));
    }
  }
};

}  // namespace pt2kit
// NOLINTEND(modernize-avoid-c-arrays)
