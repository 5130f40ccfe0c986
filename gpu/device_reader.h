#pragma once

#include "gpu/stream_ring.h"

namespace pt2kit {

/// Brings values from one GPU to the host. Each call waits for its own work, and any number of threads may call at
/// once.
class DeviceReader {
 public:
  DeviceReader(std::shared_ptr<Accelerator> accelerator, size_t streams);

  int gpu() const { return accelerator_->number(); }

  void read(const std::byte* from, ByteSpan out);
  /// Does `DeviceStream::download`, and calls `use` while the values are in pinned memory. `use` must not read the GPU.
  void download(std::span<Download> parts, const std::function<void()>& use);
  /// Runs work that waits for itself.
  void with_stream(const std::function<void(DeviceStream&)>& work);

 private:
  std::shared_ptr<Accelerator> accelerator_;
  StreamRing streams_;
};

/// The reader of the callers' own tensors on a CUDA device. It lasts as long as the process, because making and freeing
/// its memory for each call could stall the whole GPU.
std::shared_ptr<DeviceReader> lasting_reader(int index);

}  // namespace pt2kit
