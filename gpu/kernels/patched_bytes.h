#pragma once

#include "gpu/kernels/block.h"

namespace pt2kit {

/// Reads up to 8 bytes one by one, since a GPU faults on a load that is not aligned.
PT2KIT_HOST_DEVICE uint64_t read_unaligned(const std::byte* data, uint32_t bytes = 8) {
  uint64_t word = 0;
  for (uint32_t i = 0; i < bytes; ++i) word |= static_cast<uint64_t>(data[i]) << (8 * i);
  return word;
}

/// Some bytes as they will be once a list of words has replaced some of theirs. Nothing is written.
struct PatchedBytes {
  const std::byte* data = nullptr;
  const uint32_t* positions = nullptr;  // The positions ascend, and count words.
  const std::byte* words = nullptr;
  uint32_t count = 0;
  uint32_t first_position = 0;  // The number that `positions` uses for the first word of `data`.
  uint32_t word_bytes = 1;

  /// The index of the first listed word that ends after an offset.
  PT2KIT_HOST_DEVICE uint32_t seek(uint32_t offset) const {
    uint32_t low = 0;
    for (uint32_t high = count; low < high;) {
      const uint32_t middle = (low + high) / 2;
      if (offset_of(middle) + word_bytes <= offset) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    return low;
  }

  PT2KIT_HOST_DEVICE uint64_t read(uint32_t offset, uint32_t bytes = 8) const {
    uint32_t next = seek(offset);
    return patched(read_unaligned(data + offset, bytes), offset, bytes, next);
  }

  /// Reads 8 bytes. `next` comes from `seek`, and follows the reads, whose offsets must ascend.
  PT2KIT_HOST_DEVICE uint64_t read_on(uint32_t offset, uint32_t& next) const {
    const std::byte* const address = data + offset;
    const bool is_word = reinterpret_cast<uintptr_t>(address) % 8 == 0;
    return patched(is_word ? *reinterpret_cast<const uint64_t*>(address) : read_unaligned(address), offset, 8, next);
  }

  PT2KIT_HOST_DEVICE uint32_t offset_of(uint32_t index) const {
    return (positions[index] - first_position) * word_bytes;
  }

  PT2KIT_HOST_DEVICE uint64_t patched(uint64_t value, uint32_t offset, uint32_t bytes, uint32_t& next) const {
    while (next < count && offset_of(next) + word_bytes <= offset) ++next;
    PT2KIT_DO_NOT_UNROLL
    for (uint32_t i = next; i < count && offset_of(i) < offset + bytes; ++i) {
      PT2KIT_DO_NOT_UNROLL
      for (uint32_t byte = 0; byte < word_bytes; ++byte) {
        const uint32_t at = offset_of(i) + byte - offset;  // A byte before the offset wraps to a large number.
        if (at < bytes)
          value = (value & ~(uint64_t{0xff} << 8 * at)) | static_cast<uint64_t>(words[i * word_bytes + byte]) << 8 * at;
      }
    }
    return value;
  }
};

}  // namespace pt2kit
