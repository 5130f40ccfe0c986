#pragma once

#include <cstdint>
#include <functional>

namespace pt2kit::test {

/// The test program is linked with wrappers around the calls that write, sync, resize, rename and remove.
struct IoFault {
  enum class Kind : uint8_t {
    error,       // That one call fails.
    dead_disk,   // That call and all later ones fail.
    kill,        // The process ends halfway through the call.
    power_loss,  // The same, and each write since its file's last sync is lost or not, by chance.
  };

  Kind kind = Kind::error;
  int64_t calls_before = -1;
  uint64_t seed = 0;
};

constexpr int kCrashStatus = 77;

/// Not for use while other threads do I/O.
void arm(IoFault fault);
/// Disarms, and says whether the fault struck.
bool disarm();
/// Runs `work` in a child, and says whether the fault ended it.
bool crashes(IoFault fault, const std::function<void()>& work);

}  // namespace pt2kit::test
