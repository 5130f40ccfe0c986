#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>

#include "gpu/device_lane.h"

namespace pt2kit {

/// Lanes that threads borrow in turn, so that some are filled while the work of others is still running.
class LaneRing {
 public:
  LaneRing(Accelerator& accelerator, size_t lanes);

  /// The lane that has been idle longest. It goes back with the last copy of the pointer.
  std::shared_ptr<DeviceLane> borrow() { return take(nullptr); }
  /// Waits for the work of every lane.
  void finish();
  void abandon() noexcept;

 private:
  std::shared_ptr<DeviceLane> take(const DeviceLane* wanted);

  Allocation pinned_;
  Allocation device_;
  std::deque<DeviceLane> lanes_;  // After the memory, so that their streams finish before it is freed.
  std::mutex mutex_;
  std::condition_variable returned_;
  std::deque<DeviceLane*> idle_;
};

}  // namespace pt2kit
