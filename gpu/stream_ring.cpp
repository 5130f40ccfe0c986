#include "gpu/stream_ring.h"

#include <algorithm>

namespace pt2kit {

StreamRing::StreamRing(Accelerator& accelerator, size_t streams, size_t transfer_bytes)
    : pinned_(accelerator.allocate_pinned(streams * DeviceStream::pinned_bytes(transfer_bytes))),
      device_(accelerator.allocate(streams * DeviceStream::kDeviceBytes)) {
  for (size_t i = 0; i < streams; ++i) {
    idle_.push_back(&streams_.emplace_back(accelerator, pinned_.get() + i * DeviceStream::pinned_bytes(transfer_bytes),
                                           device_.get() + i * DeviceStream::kDeviceBytes));
  }
}

std::shared_ptr<DeviceStream> StreamRing::take(const DeviceStream* wanted) {
  std::unique_lock lock(mutex_);
  const auto find = [&] { return wanted == nullptr ? idle_.begin() : std::ranges::find(idle_, wanted); };
  returned_.wait(lock, [&] { return find() != idle_.end(); });
  DeviceStream* stream = *find();
  idle_.erase(find());
  lock.unlock();
  stream->begin_independent_work();
  return {stream, [this](DeviceStream* returned) {
            const std::lock_guard returning(mutex_);
            idle_.push_back(returned);
            returned_.notify_all();
          }};
}

void StreamRing::finish() {
  for (const DeviceStream& stream : streams_) take(&stream)->wait();
}

void StreamRing::abandon() noexcept {
  for (const DeviceStream& stream : streams_) take(&stream)->abandon();
}

}  // namespace pt2kit
