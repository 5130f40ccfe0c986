#pragma once

#include <functional>

#include "gpu/memory_space.h"
#include "tests/support/check.h"
#include "tests/support/simulated_device.h"

namespace pt2kit::test {

/// Runs one test on the host, on the simulated device and on CUDA, which may be its double.
/// With PT2KIT_REQUIRE_GPU set, no GPU is a failure.
inline void on_each_device(const std::function<void(const std::shared_ptr<MemorySpace>&)>& test) {
  SUBCASE("host") { test(make_host_space()); }
  SUBCASE("simulated") {
    const auto device = std::make_shared<SimulatedDevice>();
    test(make_device_space(device, 1));
    CHECK(device->live_objects() == 0);
  }
  SUBCASE("cuda") {
    std::shared_ptr<MemorySpace> space;
    const std::string reason = error_of([&] { space = open_space({"cuda"}, 4); });
    if (space) return test(space);
    REQUIRE_MESSAGE(secure_getenv("PT2KIT_REQUIRE_GPU") == nullptr, reason);
    MESSAGE("skipped: ", reason);
  }
}

inline std::string download(MemorySpace& space, const void* from, size_t size) {
  std::string bytes(size, '\0');
  space.read(static_cast<const std::byte*>(from), as_writable(bytes));
  return bytes;
}

}  // namespace pt2kit::test
