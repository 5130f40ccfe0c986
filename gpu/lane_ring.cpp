#include "gpu/lane_ring.h"

#include <algorithm>

namespace pt2kit {

LaneRing::LaneRing(Accelerator& accelerator, size_t lanes)
    : pinned_(accelerator.allocate_pinned(lanes * DeviceLane::kPinnedBytes)),
      device_(accelerator.allocate(lanes * DeviceLane::kDeviceBytes)) {
  for (size_t i = 0; i < lanes; ++i) {
    idle_.push_back(&lanes_.emplace_back(accelerator, pinned_.get() + i * DeviceLane::kPinnedBytes,
                                         device_.get() + i * DeviceLane::kDeviceBytes));
  }
}

std::shared_ptr<DeviceLane> LaneRing::take(const DeviceLane* wanted) {
  std::unique_lock lock(mutex_);
  const auto find = [&] { return wanted == nullptr ? idle_.begin() : std::ranges::find(idle_, wanted); };
  returned_.wait(lock, [&] { return find() != idle_.end(); });
  DeviceLane* lane = *find();
  idle_.erase(find());
  lock.unlock();
  return {lane, [this](DeviceLane* returned) {
            const std::lock_guard returning(mutex_);
            idle_.push_back(returned);
            returned_.notify_all();
          }};
}

void LaneRing::finish() {
  for (const DeviceLane& lane : lanes_) take(&lane)->wait();
}

void LaneRing::abandon() noexcept {
  for (const DeviceLane& lane : lanes_) take(&lane)->abandon();
}

}  // namespace pt2kit
