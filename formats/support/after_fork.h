#pragma once

#include <functional>

namespace pt2kit {

/// While this object lives, every fork runs its repair in the child, where the thread that forked is the only thread.
/// The repair must not fail, take a lock, or make or destroy another `AfterFork`.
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
