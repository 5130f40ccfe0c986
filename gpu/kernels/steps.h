#pragma once

#include "formats/packed/steps.h"
#include "gpu/kernels/hash.h"
#include "gpu/kernels/move.h"

// NOLINTBEGIN(modernize-avoid-c-arrays): std::array is not usable in device code.
namespace pt2kit {

/// Each block makes the checks of `take_steps` for one chunk, and writes the chunk's new words apart from its values. A
/// chunk that is not the base gets its present words.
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
    const ChunkSteps& chunk = chunks[block.index];
    const uint32_t size = chunk.word_count * format.bytes;
    shared.hasher.start(block, secret);
    const uint64_t found = shared.hasher.hash(block, {chunk.values}, size);
    block.each([&](uint32_t thread) {
      if (thread != 0) return;
      shared.before = shared.after = {};
      atomic_add(&tally->digest, found * chunk.digest_factor);
      if (found != chunk.base_hash && chunk.digest_factor == 0)
        atomic_add(found == chunk.result_hash ? &tally->result_chunks : &tally->foreign_chunks, uint64_t{1});
    });
    const bool is_base = found == chunk.base_hash;
    block.each([&](uint32_t thread) {
      with_word(format.bytes, [&](auto word) { make_words<decltype(word)>(chunk, is_base, thread, shared); });
    });
    if (!is_base || !chunk.changes_values()) return;
    const bool is_full = chunk.positions == nullptr && chunk.step_count > 0;
    const PatchedBytes stepped{is_full ? chunk.words : chunk.values, chunk.positions,      chunk.words,
                               is_full ? 0 : chunk.step_count,       chunk.first_position, format.bytes};
    const uint64_t result = shared.hasher.hash(block, stepped, size);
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
  PT2KIT_HOST_DEVICE void make_words(const ChunkSteps& chunk, bool is_base, uint32_t thread, Shared& shared) const {
    PT2KIT_DO_NOT_UNROLL
    for (uint32_t i = thread; i < chunk.step_count; i += kBlockThreads) {
      const T before = reinterpret_cast<const T*>(chunk.values)[chunk.word_of(i)];
      const T step = is_base ? reinterpret_cast<const T*>(chunk.steps)[i] : T{0};
      const T after = reinterpret_cast<T*>(chunk.words)[i] = after_step(before, step, is_float_format(format));
      shared.before.count(to_double(before, format));
      shared.after.count(to_double(after, format));
    }
  }
};

PT2KIT_HOST_DEVICE void atomic_merge(StepTally* total, const StepTally& part) {
  atomic_add(&total->checksum_change, part.checksum_change);
  atomic_add(&total->memory_change, part.memory_change);
  atomic_count(&total->new_nans, part.new_nans);
  atomic_count(&total->new_infinities, part.new_infinities);
  atomic_count(&total->new_positive_infinities, part.new_positive_infinities);
}

/// Does what `turn_steps_into_words` does, for a view of any layout. The packed words of the move are the steps.
struct ListedStepsKernel {
  using Shared = StepTally;

  Move move;
  /// Adding this to a word's position in the view gives its position in the tensor.
  int64_t position_shift;
  NumberFormat format;
  StepTally* tally;

  PT2KIT_HOST_DEVICE void step_words(ThreadPosition thread, StepTally& own) const {
    with_word(move.word_bytes, [&](auto word) {
      using T = decltype(word);
      T* const words = reinterpret_cast<T*>(move.packed);
      PT2KIT_DO_NOT_UNROLL
      for (uint32_t i = thread.index; i < move.count; i += thread.count) {
        const int64_t position = move.positions.position_of(i);
        const T* const address = reinterpret_cast<const T*>(move.base) + move.view.offset_of(position);
        const T before = *address;
        const T after = words[i] = after_step(before, words[i], is_float_format(format));
        const auto in_tensor = static_cast<uint64_t>(position + position_shift);
        own.checksum_change += tensor_checksum_term(in_tensor, after) - tensor_checksum_term(in_tensor, before);
        if (move.positions.ids != nullptr)
          own.memory_change += memory_checksum_term(address, after) - memory_checksum_term(address, before);
        own.count_if_spoiled(before, after, format);
      }
    });
  }

  template <typename Block>
  PT2KIT_HOST_DEVICE void run(const Block& block, Shared& shared) const {
    run_with_tally(block, shared, tally, [&](ThreadPosition thread, StepTally& own) { step_words(thread, own); });
  }
};

}  // namespace pt2kit
// NOLINTEND(modernize-avoid-c-arrays)
