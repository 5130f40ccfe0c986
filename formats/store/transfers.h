#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include "formats/store/read_cache.h"

namespace pt2kit {

/// The state that the stores of one operation share: its cancellation, and a bounded cache of what was read from them.
class Transfers : public std::enable_shared_from_this<Transfers> {
 public:
  /// Call `close` before `job` ends, if anything was cached.
  explicit Transfers(const Job& job) : job_(&job), cache_(job.threads(), [this] { check_cancelled(); }) {}

  /// Stops reading ahead. Reads from anything that was opened through this object fail from then on.
  void close() noexcept;
  void check_cancelled() const;
  const Job& job() const {
    check_cancelled();
    return *job_;
  }
  void pause(double seconds) const;
  /// Like `Job::for_each`, for tasks that mostly wait.
  void for_each(size_t count, unsigned at_once, const std::function<void(size_t)>& task) const;

  /// The same bytes, read from `slow` only in whole pages. Once much has been read, what follows is fetched ahead.
  /// `streams` counts the sources that are read side by side, this one among them.
  Bytes cached(Bytes slow, uint64_t page_bytes, bool is_remote, unsigned streams = 1);
  /// Says that the operation reads each large file from end to end, so that reading ahead need not begin slowly.
  void expect_whole_files() { expects_whole_files_ = true; }

 private:
  class Cached;

  const Job* job_;
  std::atomic<bool> is_closed_ = false;
  std::atomic<bool> expects_whole_files_ = false;
  ReadCache cache_;
};

}  // namespace pt2kit
