#pragma once

#include "formats/numeric/checksums.h"
#include "gpu/kernels/move.h"

namespace pt2kit {

/// Which words of a move a memory checksum is taken of.
enum class Summed : uint8_t {
  present,  // The words that the positions hold now.
  packed,   // The packed words, as if they lay at the positions.
  change,   // The second sum less the first.
};

struct MemoryChecksum {
  uint64_t sum = 0;
};

PT2KIT_HOST_DEVICE void atomic_merge(MemoryChecksum* total, const MemoryChecksum& part) {
  atomic_add(&total->sum, part.sum);
}

struct ChecksumKernel {
  using Shared = MemoryChecksum;

  Move move;
  Summed summed;
  MemoryChecksum* total;

  /// The term of packed word `index`, which belongs at `address`.
  template <typename T>
  PT2KIT_HOST_DEVICE uint64_t term(uint32_t index, const std::byte* address) const {
    const uint64_t present =
        summed == Summed::packed ? 0 : memory_checksum_term(address, *reinterpret_cast<const T*>(address));
    if (summed == Summed::present) return present;
    return memory_checksum_term(address, reinterpret_cast<const T*>(move.packed)[index]) - present;
  }

  template <typename Block>
  PT2KIT_HOST_DEVICE void run(const Block& block, Shared& shared) const {
    run_with_tally(block, shared, total, [&](ThreadPosition thread, MemoryChecksum& own) {
      with_word(move.word_bytes, [&](auto word) {
        PT2KIT_DO_NOT_UNROLL
        for (uint32_t i = thread.index; i < move.count; i += thread.count)
          own.sum += term<decltype(word)>(i, move.address_of(i));
      });
    });
  }
};

}  // namespace pt2kit
