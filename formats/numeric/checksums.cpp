#include "formats/numeric/checksums.h"

#include <algorithm>

#include "formats/numeric/vector_kernels.h"

namespace pt2kit {

uint64_t memory_checksum(const void* address, const std::byte* bytes, size_t size) {
  const auto start = reinterpret_cast<uintptr_t>(address);
  const size_t head = std::min<size_t>(-start % 4, size);
  const size_t cells = (size - head) / 4;
  uint64_t sum = vector_kernels().sum_memory_terms(bytes + head, cells, static_cast<uint32_t>((start + head) / 4));
  const auto add_bytes = [&](size_t first, size_t end) {
    for (size_t i = first; i < end; ++i)
      sum += memory_checksum_term(static_cast<const std::byte*>(address) + i, static_cast<uint8_t>(bytes[i]));
  };
  add_bytes(0, head);
  add_bytes(head + 4 * cells, size);
  return sum;
}

}  // namespace pt2kit
