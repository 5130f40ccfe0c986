#include "formats/support/job.h"

#include <sched.h>

#include <algorithm>
#include <exception>
#include <system_error>
#include <thread>
#include <vector>

#include <cstdlib>
#include "formats/support/fail.h"
#include "formats/support/stopwatch.h"
#include "formats/support/text.h"

namespace pt2kit {
namespace {

unsigned usable_cores() {
  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof(cores), &cores) == 0) return static_cast<unsigned>(CPU_COUNT(&cores));
  return std::max(std::thread::hardware_concurrency(), 1U);
}

/// A thread's first exception takes memory from the loader, which aborts if there is none. This function takes that
/// memory early, and returns false if there is none now.
bool prepare_to_throw() {
  void* volatile probe = std::malloc(4096);
  const bool has_memory = probe != nullptr;
  std::free(probe);
  const volatile int thrown = has_memory ? std::uncaught_exceptions() : 0;
  return has_memory && thrown >= 0;
}

/// The first number of a variable that may hold a list, or 0.
unsigned number_in(const char* variable) {
  const char* list = secure_getenv(variable);
  const int64_t number = parse_integer(split(list != nullptr ? list : "", ',').front()).value_or(0);
  return static_cast<unsigned>(std::clamp<int64_t>(number, 0, INT32_MAX));
}

/// One rank's share of the cores. torchrun leaves all cores to each rank, and MPI may have bound a rank to its share.
unsigned share_of_cores() {
  if (const unsigned ranks = number_in("LOCAL_WORLD_SIZE"); ranks > 0) return std::max(usable_cores() / ranks, 1U);
  const unsigned ranks = std::max({number_in("OMPI_COMM_WORLD_LOCAL_SIZE"), number_in("MPI_LOCALNRANKS"), 1U});
  return std::clamp(std::thread::hardware_concurrency() / ranks, 1U, usable_cores());
}

/// torchrun sets OMP_NUM_THREADS to 1 for every user who has not set it, so that value says nothing there.
unsigned default_threads() {
  const unsigned asked = number_in("OMP_NUM_THREADS");
  const bool is_torchruns = asked == 1 && number_in("LOCAL_WORLD_SIZE") > 1;
  return asked > 0 && !is_torchruns ? std::min(asked, usable_cores()) : share_of_cores();
}

}  // namespace

Job::Job(Execution execution, Interrupt* interrupt)
    : execution_(std::move(execution)),
      interrupt_(interrupt),
      threads_(execution_.threads == 0 ? default_threads() : execution_.threads) {
  prepare_to_throw();
}

void Job::check_cancelled() const {
  if (interrupt_ != nullptr) interrupt_->poll();
  if (execution_.cancel != nullptr && execution_.cancel->load()) fail_cancelled("interrupted; nothing was changed");
}

void Job::pause(double seconds) const {
  for (const Stopwatch watch; watch.seconds() < seconds;) {
    check_cancelled();
    std::this_thread::sleep_for(std::chrono::duration<double>(std::min(0.02, seconds - watch.seconds())));
  }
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
    // No work begins until every helper is ready, since work could take the memory that a helper has just found.
    std::atomic<size_t> ready = 0;
    std::atomic<bool> has_begun = false;
    const auto help = [&] {
      const bool can_work = prepare_to_throw();
      ++ready;
      ready.notify_one();
      has_begun.wait(false);
      if (can_work) work();
    };
    std::vector<std::jthread> helpers;
    try {
      while (helpers.size() + 1 < std::min<size_t>(threads_, count)) helpers.emplace_back(help);
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
      // The system has no more threads to give, and those that started do all the work.
    }
    for (size_t seen = 0; (seen = ready) < helpers.size();) ready.wait(seen);
    has_begun = true;
    has_begun.notify_all();
    work();
  }
  if (failure) std::rethrow_exception(failure);
}

}  // namespace pt2kit
