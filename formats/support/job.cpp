#include "formats/support/job.h"

#include <sched.h>

#include <algorithm>
#include <exception>
#include <system_error>
#include <thread>
#include <vector>

#include "formats/support/fail.h"

namespace pt2kit {
namespace {

unsigned usable_cores() {
  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof(cores), &cores) == 0) return static_cast<unsigned>(CPU_COUNT(&cores));
  return std::max(std::thread::hardware_concurrency(), 1U);
}

}  // namespace

Job::Job(Execution execution)
    : execution_(std::move(execution)), threads_(execution_.threads == 0 ? usable_cores() : execution_.threads) {}

void Job::check_cancelled() const {
  if (execution_.cancel != nullptr && execution_.cancel->load()) fail_cancelled("interrupted; nothing was changed");
}

void Job::advance(uint64_t bytes) {
  done_bytes_ += bytes;
  if (!execution_.on_progress) return;
  const std::lock_guard lock(reporting_);
  execution_.on_progress(done_bytes_, total_bytes_);
}

void Job::for_each(size_t count, const std::function<void(size_t)>& task) const {
  std::atomic<size_t> next = 0;
  std::mutex mutex;
  std::exception_ptr failure;
  size_t failed_task = count;
  const auto work = [&] {
    for (size_t index = next++; index < count; index = next++) {
      try {
        check_cancelled();
        task(index);
      } catch (...) {
        next = count;
        const std::lock_guard lock(mutex);
        if (index < failed_task) {
          failed_task = index;
          failure = std::current_exception();
        }
      }
    }
  };
  {
    std::vector<std::jthread> helpers;
    try {
      while (helpers.size() + 1 < std::min<size_t>(threads_, count)) helpers.emplace_back(work);
    } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch)
      // The system has no more threads to give, and those that started do all the work.
    }
    work();
  }
  if (failure) std::rethrow_exception(failure);
}

}  // namespace pt2kit
