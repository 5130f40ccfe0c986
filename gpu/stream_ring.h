#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>

#include "gpu/device_stream.h"

namespace pt2kit {

/// Streams that threads borrow in turn, so that some are filled while the work of others is still running.
class StreamRing {
 public:
  /// `transfer_bytes` is the size of each stream's pinned buffer.
  StreamRing(Accelerator& accelerator, size_t streams, size_t transfer_bytes);

  /// Borrows the stream that has been idle longest. It goes back with the last copy of the pointer.
  std::shared_ptr<DeviceStream> borrow() { return take(nullptr); }
  /// Waits for the work of every stream.
  void finish();
  void abandon() noexcept;

 private:
  std::shared_ptr<DeviceStream> take(const DeviceStream* wanted);

  Allocation pinned_;
  Allocation device_;
  std::deque<DeviceStream> streams_;  // The streams come after the memory, so that they finish before it is freed.
  std::mutex mutex_;
  std::condition_variable returned_;
  std::deque<DeviceStream*> idle_;
};

}  // namespace pt2kit
