#pragma once

#include "formats/io/bytes.h"
#include "gpu/memory_space.h"

namespace pt2kit {

/// `size` bytes of a memory space, from `memory` on, as a source.
Bytes bytes_in_space(std::string name, std::shared_ptr<MemorySpace> space, std::shared_ptr<const std::byte> memory,
                     uint64_t size);

/// Memory that somebody else keeps alive.
template <typename Byte>
std::shared_ptr<Byte> borrowed(Byte* memory) {
  return {std::shared_ptr<void>(), memory};
}

}  // namespace pt2kit
