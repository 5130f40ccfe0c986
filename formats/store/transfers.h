#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>
#include "formats/io/bytes.h"
#include "formats/support/job.h"

namespace pt2kit {

/// The state that the stores of one operation share: its cancellation, and a bounded cache of what was read from them.
class Transfers : public std::enable_shared_from_this<Transfers> {
 public:
  /// The requests that run at once. They wait more than they work, so this does not follow the cores.
  static constexpr unsigned kRequests = 8;

  /// Call `close` before `job` ends.
  explicit Transfers(const Job& job);

  /// Stops reading ahead. Reads from anything that was opened through this object fail from then on.
  void close() noexcept;
  void check_cancelled() const;
  const Job& job() const {
    check_cancelled();
    return *job_;
  }
  void pause(double seconds) const;
  /// Like `Job::for_each`, for tasks that are requests.
  void for_each(size_t count, const std::function<void(size_t)>& task) const;

  /// The same bytes, read from `slow` only in whole pages. Once much has been read, what follows is fetched ahead.
  Bytes cached(Bytes slow, uint64_t page_bytes);

 private:
  class Cached;
  struct Run;
  using RunData = std::unique_ptr<std::byte[]>;  // NOLINT(modernize-avoid-c-arrays): a vector would zero it.
  using RunKey = std::pair<const ByteSource*, uint64_t>;

  void read(const Bytes& slow, uint64_t page_bytes, uint64_t offset, ByteSpan out);
  std::shared_ptr<Run> run_at(const Bytes& slow, uint64_t offset, uint64_t end, uint64_t page_bytes);
  void queue_ahead(const Bytes& slow, uint64_t offset, uint64_t end, uint64_t page_bytes);
  void fetch(Run& run, std::unique_lock<std::mutex>& lock);
  void fetch_queued();
  void evict();

  const Job* job_;
  uint64_t lag_bytes_;  // How far apart the threads that read one stream may be.
  std::atomic<bool> is_closed_ = false;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<RunKey, std::shared_ptr<Run>> runs_;
  std::deque<std::weak_ptr<Run>> queue_;
  std::vector<std::thread> fetchers_;
  /// The buffers of evicted runs. Freed buffers would pile up in the allocator's arena of each fetcher.
  std::vector<RunData> spare_buffers_;
  uint64_t held_bytes_ = 0;
  uint64_t uses_ = 0;
};

}  // namespace pt2kit
