#pragma once

// A double of the CUDA runtime: it is linked in the real one's place, beneath the real `gpu/cuda_*` files, and gives
// them two simulated GPUs. It counts and can fail calls. It is never a source of timings, or a user's device.

#include <array>
#include <string>

#include "tests/support/simulated_device.h"

namespace pt2kit::test {

struct CudaMachine {
  static constexpr int kGpus = 2;

  std::array<std::shared_ptr<SimulatedDevice>, kGpus> gpus = {std::make_shared<SimulatedDevice>(),
                                                              std::make_shared<SimulatedDevice>()};
  /// One bit for each GPU on which a context was ever created.
  std::atomic<uint32_t> contexts = 0;
  /// Launches of a kernel that nothing had loaded.
  std::atomic<uint64_t> lazy_loads = 0;

  std::mutex mutex;  // For all below.
  std::map<void*, Allocation> allocations;
  std::set<std::pair<int, const void*>> loaded_kernels;
  /// The call that many from now fails. With a name, only calls of that function count.
  int64_t calls_until_failure = -1;
  std::string failing_function;
  std::string last_failed_function;
};

CudaMachine& cuda_machine();

}  // namespace pt2kit::test
