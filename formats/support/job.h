#pragma once

#include <atomic>
#include <functional>
#include <mutex>

#include "formats/support/interrupt.h"
#include "pt2kit/execution.h"

namespace pt2kit {

/// The threads, progress and cancellation of one operation.
class Job {
 public:
  /// A job with an `interrupt` must not outlive the thread that the interrupt belongs to.
  explicit Job(Execution execution = {}, Interrupt* interrupt = nullptr);

  unsigned threads() const { return threads_; }
  void check_cancelled() const;
  /// Sleeps, and fails at once if the job is cancelled meanwhile.
  void pause(double seconds) const;
  void expect(uint64_t bytes) { total_bytes_ += bytes; }
  void advance(uint64_t bytes);

  /// Calls `task(0)` to `task(count - 1)` on all threads, starting them in order. Rethrows the failure of the
  /// earliest task, so that the message does not depend on timing.
  void for_each(size_t count, const std::function<void(size_t)>& task) const;

 private:
  Execution execution_;
  Interrupt* interrupt_;
  unsigned threads_;
  std::atomic<uint64_t> done_bytes_ = 0;
  std::atomic<uint64_t> total_bytes_ = 0;
  std::mutex reporting_;
};

}  // namespace pt2kit
