#pragma once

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

/// Holds runs of pages of slow sources, and has threads that fetch the runs that are queued.
class ReadCache {
 public:
  struct Source {
    Bytes bytes;
    uint64_t page_bytes;
    uint64_t run_bytes;    // The most that one read of `bytes` takes.
    unsigned at_once;      // The reads of `bytes` that may run at once.
    unsigned streams = 1;  // The sources that are read side by side with this one, and share its window.

    uint64_t window_bytes() const { return run_bytes * at_once; }
  };

  /// `readers` is the number of threads that read one stream.
  ReadCache(unsigned readers, std::function<void()> check_cancelled);

  /// How far apart the threads that read one stream may be.
  uint64_t lag_bytes() const { return lag_bytes_; }
  /// Fills `out`. A part that no run holds is fetched with at least `least_bytes`.
  void read(const Source& source, uint64_t offset, ByteSpan out, uint64_t least_bytes);
  /// Has the threads fetch a range, in runs of a size.
  void queue(const Source& source, uint64_t offset, uint64_t end, uint64_t run_bytes);
  /// Waits for the threads, and frees the memory.
  void close() noexcept;

 private:
  struct Run;
  /// The buffers are mappings, because freed memory would pile up in the allocator's arena of each thread.
  struct Unmap {
    uint64_t size;
    void operator()(std::byte* data) const;
  };
  using Mapping = std::unique_ptr<std::byte, Unmap>;

  std::shared_ptr<Run> run_at(const Source& source, uint64_t offset, uint64_t end);
  void fetch(Run& run, std::unique_lock<std::mutex>& lock);
  void fetch_queued();
  void evict(uint64_t wanted_size);

  std::function<void()> check_cancelled_;
  uint64_t lag_bytes_;
  std::mutex mutex_;
  std::condition_variable has_queued_;
  std::condition_variable has_fetched_;
  bool is_closed_ = false;
  std::map<std::pair<const ByteSource*, uint64_t>, std::shared_ptr<Run>> runs_;
  std::deque<std::weak_ptr<Run>> queue_;
  std::vector<std::thread> fetchers_;
  Mapping spare_{nullptr, {0}};  // The buffer of a run that was evicted for a run of its size.
  uint64_t capacity_ = 0;
  uint64_t held_bytes_ = 0;
  uint64_t uses_ = 0;
};

}  // namespace pt2kit
