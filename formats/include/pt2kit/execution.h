#pragma once

#include <atomic>
#include <cstdint>
#include <functional>

namespace pt2kit {

/// How an operation may use the machine, and how its caller watches and stops it.
struct Execution {
  /// The number of threads. 0 means the default of pt2(1): the process's share of the cores.
  unsigned threads = 0;
  /// Any worker may call this function, one call at a time. The total may grow as work is found.
  std::function<void(uint64_t done_bytes, uint64_t total_bytes)> on_progress;
  /// When this turns true the operation cleans up and throws Error. A signal handler may set it.
  const std::atomic<bool>* cancel = nullptr;
};

}  // namespace pt2kit
