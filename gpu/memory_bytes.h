#pragma once

#include "formats/io/bytes.h"
#include "gpu/device_reader.h"
#include "gpu/memory_space.h"

namespace pt2kit {

/// `size` bytes from `memory` on, as a source. `reader` is that of their GPU, or null if they are the host's.
Bytes bytes_in_memory(std::string name, std::shared_ptr<DeviceReader> reader, std::shared_ptr<const std::byte> memory,
                      uint64_t size);

/// A tensor that kernels can read where it lies.
struct GpuTensor {
  DeviceReader* reader;
  DeviceView view;
};

std::optional<GpuTensor> gpu_tensor_of(const Tensor& tensor);

/// Memory that somebody else keeps alive.
template <typename Byte>
std::shared_ptr<Byte> borrowed(Byte* memory) {
  return {std::shared_ptr<void>(), memory};
}

}  // namespace pt2kit
