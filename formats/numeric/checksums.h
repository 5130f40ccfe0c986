#pragma once

// Two checksums that are sums of one term for each word. A change updates either checksum from the old and the new
// words alone, and parts of a tensor can be summed in any order.

#include <cstddef>

#include "formats/numeric/element.h"

namespace pt2kit {

/// One word's term in the checksum of its tensor. `position` counts words in row-major order. Packed deltas store
/// differences of this checksum, so the function must never change.
PT2KIT_HOST_DEVICE uint64_t tensor_checksum_term(uint64_t position, uint64_t word) {
  uint64_t mixed = (position * 0x9e3779b97f4a7c15 + word) * 0xbf58476d1ce4e5b9;
  mixed = (mixed ^ mixed >> 32) * 0x94d049bb133111eb;
  return mixed ^ mixed >> 32;
}

// The memory checksum shows whether another program has written to live weights, and is never stored. It multiplies
// each aligned 32 bits by a key that follows from their address. So views of any dtype and layout agree on it.

/// `cell` is an address divided by 4.
PT2KIT_HOST_DEVICE uint32_t memory_key(uint32_t cell) {
  const uint32_t spread = cell * 0x9e3779b1U;
  return (spread ^ spread >> 15) * 0x85ebca77U | 1U;
}

/// The term of a word that lies, or will lie, at an address which is a multiple of the word's size.
template <typename T>
PT2KIT_HOST_DEVICE uint64_t memory_checksum_term(const void* address, T word) {
  const auto at = reinterpret_cast<uintptr_t>(address);
  const auto cell = static_cast<uint32_t>(at / 4);
  const uint64_t low = uint64_t{memory_key(cell)} * (static_cast<uint32_t>(word) << (at % 4 * 8));
  if constexpr (sizeof(T) == 8) {
    return low + memory_key(cell + 1) * (word >> 32);
  } else {
    return low;
  }
}

/// The memory checksum that `size` bytes have once they lie at `address`, which is not read.
uint64_t memory_checksum(const void* address, const std::byte* bytes, size_t size);

}  // namespace pt2kit
