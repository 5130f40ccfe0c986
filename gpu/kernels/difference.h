#pragma once

#include "formats/packed/steps.h"
#include "gpu/kernels/hash.h"

// NOLINTBEGIN(modernize-avoid-c-arrays): std::array is not usable in device code.
namespace pt2kit {

/// Each block hashes two versions of one chunk, and codes their difference so that little must cross the bus. For each
/// word that changes, the code has its distance from the last such word, and then its step. Both are in Elias's delta
/// code, and bits fill each byte from the lowest.
struct DifferenceKernel {
  static constexpr uint32_t kMostChunks = 16;

  struct Result {
    uint64_t before_hash, after_hash;
    uint32_t changed;
    uint32_t bytes;
    /// Whether the code would be longer than the chunk. The chunk's room then holds the step of every word instead.
    uint32_t is_plain;
  };

  /// The changes in the run of words that one thread compares. Positions count from 1, and 0 means none.
  struct Run {
    uint32_t first, last, changed;
    uint32_t bits;      // The length of the run's code, apart from its first distance.
    uint32_t previous;  // The last change before the run.
    uint32_t start;     // The bit at which the run's code begins.
  };

  struct Shared {
    BlockHasher hasher;
    Run runs[kBlockThreads];
    uint32_t bits;
  };

  const std::byte* before;
  const std::byte* after;
  uint32_t count;
  uint32_t chunk_words;
  NumberFormat format;
  std::byte* codes;  // Each chunk's code goes to the offset that the chunk has in `before`.
  Result* results;
  HashSecret secret;

  template <typename Block>
  PT2KIT_HOST_DEVICE void run(const Block& block, Shared& shared) const {
    const uint32_t first = block.index * chunk_words;
    const uint32_t words = count - first < chunk_words ? count - first : chunk_words;
    const uint32_t size = words * format.bytes;
    const uint32_t offset = first * format.bytes;
    shared.hasher.start(block, secret);
    PT2KIT_DO_NOT_UNROLL
    for (uint32_t side = 0; side < 2; ++side) {
      const uint64_t hash = shared.hasher.hash(block, {(side == 0 ? before : after) + offset}, size);
      block.each([&](uint32_t thread) {
        if (thread == 0) (side == 0 ? results[block.index].before_hash : results[block.index].after_hash) = hash;
      });
    }
    block.each([&](uint32_t thread) { shared.runs[thread] = measure_run(first, words, thread); });
    block.each([&](uint32_t thread) {
      if (thread == 0) join_runs(shared, size, results[block.index]);
    });
    auto* const cells = reinterpret_cast<uint32_t*>(codes + offset);
    if (shared.bits > 8 * size) return block.each([&](uint32_t thread) { write_plain_steps(first, words, thread); });
    block.each([&](uint32_t thread) {
      for (uint32_t i = thread; i < (shared.bits + 31) / 32; i += kBlockThreads) cells[i] = 0;
    });
    block.each([&](uint32_t thread) { write_run(first, words, thread, shared.runs[thread], cells); });
  }

  PT2KIT_HOST_DEVICE static uint32_t width_of(uint64_t number) {
#ifdef __CUDA_ARCH__
    return 64 - __clzll(static_cast<long long>(number));
#else
    return 64 - static_cast<uint32_t>(__builtin_clzll(number));
#endif
  }

  /// The length of the code of a number from 1 up.
  PT2KIT_HOST_DEVICE static uint32_t code_bits(uint64_t number) {
    return width_of(number) + 2 * width_of(width_of(number)) - 2;
  }

  /// Adds bits to cells that start as zeros. Two threads may share a cell, but no bit of it.
  struct CodeWriter {
    uint32_t* cell;
    uint32_t used;
    uint64_t pending = 0;

    PT2KIT_HOST_DEVICE void put(uint64_t value, uint32_t width) {
      pending |= (value & ((uint64_t{1} << width) - 1)) << used;
      used += width;
      if (used < 32) return;
      atomic_add(cell++, static_cast<uint32_t>(pending));
      pending >>= 32;
      used -= 32;
    }

    PT2KIT_HOST_DEVICE void put_number(uint64_t number) {
      const uint32_t low_bits = width_of(number) - 1;
      const uint32_t zeros = width_of(low_bits + 1) - 1;
      put(uint64_t{(low_bits + 1) << 1 | 1} << zeros, 2 * zeros + 1);
      put(number, low_bits < 32 ? low_bits : 32);
      if (low_bits > 32) put(number >> 32, low_bits - 32);
    }
  };

  PT2KIT_HOST_DEVICE uint64_t step_at(uint32_t index) const {
    return with_word(format.bytes, [&](auto word) {
      using T = decltype(word);
      return uint64_t{step_between(reinterpret_cast<const T*>(before)[index], reinterpret_cast<const T*>(after)[index],
                                   is_float_format(format))};
    });
  }

  /// Calls `visit(position from 1, step)` for each change in a thread's run.
  template <typename Visit>
  PT2KIT_HOST_DEVICE void for_each_change(uint32_t first, uint32_t words, uint32_t thread, const Visit& visit) const {
    const uint32_t length = (words + kBlockThreads - 1) / kBlockThreads;
    PT2KIT_DO_NOT_UNROLL
    for (uint32_t i = thread * length; i < (thread + 1) * length && i < words; ++i) {
      if (const uint64_t step = step_at(first + i); step != 0) visit(i + 1, step);
    }
  }

  PT2KIT_HOST_DEVICE Run measure_run(uint32_t first, uint32_t words, uint32_t thread) const {
    Run own = {};
    for_each_change(first, words, thread, [&](uint32_t position, uint64_t step) {
      own.bits += code_bits(step) + (own.first == 0 ? 0 : code_bits(position - own.last));
      if (own.first == 0) own.first = position;
      own.last = position;
      ++own.changed;
    });
    return own;
  }

  PT2KIT_HOST_DEVICE static void join_runs(Shared& shared, uint32_t size, Result& result) {
    uint32_t previous = 0;
    uint32_t bits = 0;
    uint32_t changed = 0;
    PT2KIT_DO_NOT_UNROLL
    for (Run& own : shared.runs) {
      own.previous = previous;
      own.start = bits;
      if (own.changed == 0) continue;
      bits += code_bits(own.first - previous) + own.bits;
      changed += own.changed;
      previous = own.last;
    }
    shared.bits = bits;
    result.changed = changed;
    result.is_plain = bits > 8 * size ? 1 : 0;
    result.bytes = bits > 8 * size ? size : (bits + 7) / 8;
  }

  PT2KIT_HOST_DEVICE void write_run(uint32_t first, uint32_t words, uint32_t thread, const Run& own,
                                    uint32_t* cells) const {
    CodeWriter writer{cells + own.start / 32, own.start % 32};
    uint32_t previous = own.previous;
    for_each_change(first, words, thread, [&](uint32_t position, uint64_t step) {
      writer.put_number(position - previous);
      writer.put_number(step);
      previous = position;
    });
    atomic_add(writer.cell, static_cast<uint32_t>(writer.pending));
  }

  PT2KIT_HOST_DEVICE void write_plain_steps(uint32_t first, uint32_t words, uint32_t thread) const {
    PT2KIT_DO_NOT_UNROLL
    for (uint32_t i = first + thread; i < first + words; i += kBlockThreads) {
      const uint64_t step = step_at(i);
      with_word(format.bytes,
                [&](auto word) { reinterpret_cast<decltype(word)*>(codes)[i] = static_cast<decltype(word)>(step); });
    }
  }
};

}  // namespace pt2kit
// NOLINTEND(modernize-avoid-c-arrays)
