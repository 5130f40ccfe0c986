#pragma once

#include <functional>

namespace pt2kit {

/// While it lives, every fork runs its repair in the child, where the thread that forked is the only one. The repair
/// must not fail, take a lock, or make or destroy another of these.
class AfterFork {
 public:
  explicit AfterFork(std::function<void()> repair);
  AfterFork(const AfterFork&) = delete;
  AfterFork& operator=(const AfterFork&) = delete;
  ~AfterFork();

 private:
  std::function<void()> repair_;
};

}  // namespace pt2kit
