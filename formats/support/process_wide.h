#pragma once

#include <memory>
#include <mutex>
#include "formats/support/after_fork.h"

namespace pt2kit {

namespace detail {

template <typename Value>
struct ProcessWide {
  static ProcessWide& instance() {
    static auto* const kept = new ProcessWide;
    return *kept;
  }

  std::mutex mutex;
  Value* value = nullptr;
  AfterFork after_fork{[this] {
    std::construct_at(&mutex);
    value = nullptr;
  }};
};

}  // namespace detail

/// Runs `work` on the process's one `Value`, under a lock. The child of a fork begins with a new value, since another
/// thread may have been changing the parent's. The value is never destroyed, since a thread may use it during exit.
template <typename Value, typename Work>
auto with_process_wide(const Work& work) {
  auto& kept = detail::ProcessWide<Value>::instance();
  const std::lock_guard lock(kept.mutex);
  if (kept.value == nullptr) kept.value = new Value;
  return work(*kept.value);
}

}  // namespace pt2kit
