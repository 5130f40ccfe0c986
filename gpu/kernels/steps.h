#pragma once

#include "formats/packed/steps.h"
#include "gpu/kernels/hash.h"

// NOLINTBEGIN(modernize-avoid-c-arrays): std::array is not usable in device code.
namespace pt2kit {

/// Each block does to one chunk what `take_steps` does.
struct StepsKernel {
  static constexpr uint32_t kMostChunks = 16;

  struct Shared {
    BlockHasher hasher;
    uint32_t nans_before, nans_after;
    uint32_t infinities_before, infinities_after;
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
      shared.nans_before = shared.nans_after = shared.infinities_before = shared.infinities_after = 0;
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
      if (shared.nans_after > shared.nans_before)
        atomic_add(&tally->new_nans, uint64_t{shared.nans_after - shared.nans_before});
      if (shared.infinities_after > shared.infinities_before)
        atomic_add(&tally->new_infinities, uint64_t{shared.infinities_after - shared.infinities_before});
    });
  }

  template <typename T>
  PT2KIT_HOST_DEVICE void step_words(const ChunkSteps& chunk, uint32_t thread, Shared& shared) const {
    PT2KIT_DO_NOT_UNROLL
    for (uint32_t i = thread; i < chunk.step_count; i += kBlockThreads) {
      T* place = reinterpret_cast<T*>(chunk.values) + chunk.word_of(i);
      const T before = *place;
      const T after = after_step(before, reinterpret_cast<const T*>(chunk.steps)[i], is_float_format(format));
      *place = after;
      if (const double value = to_double(before, format); !is_finite(value))
        atomic_add(is_nan(value) ? &shared.nans_before : &shared.infinities_before, 1U);
      if (const double value = to_double(after, format); !is_finite(value))
        atomic_add(is_nan(value) ? &shared.nans_after : &shared.infinities_after, 1U);
    }
  }
};

}  // namespace pt2kit
// NOLINTEND(modernize-avoid-c-arrays)
