#pragma once

#include <chrono>
#include <thread>

namespace pt2kit {

/// A question that one thread wants to be asked now and then while it waits or works in pt2kit: whether to stop. This
/// serves callers such as Python, whose signal handlers run only when that thread asks for them.
class Interrupt {
 public:
  using Question = int (*)();
  static constexpr std::chrono::milliseconds kInterval{50};

  /// Null takes the question away.
  void set(Question question) { question_ = question; }
  bool is_set() const { return question_ != nullptr; }
  /// Whether the thread has called pt2kit again from inside its answer.
  bool is_being_asked() const { return is_being_asked_; }
  /// Fails as cancelled if the answer is yes. It does nothing on another thread, or soon after it last asked.
  void poll();

 private:
  Question question_ = nullptr;
  std::thread::id owner_ = std::this_thread::get_id();
  std::chrono::steady_clock::time_point last_asked_;
  bool is_being_asked_ = false;
};

/// The calling thread's interrupt.
Interrupt* thread_interrupt();

}  // namespace pt2kit
