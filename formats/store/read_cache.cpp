#include "formats/store/read_cache.h"

#include <sys/mman.h>
#include <algorithm>
#include <cstring>
#include "formats/support/fail.h"

namespace pt2kit {

/// Some pages that are fetched together.
struct ReadCache::Run {
  enum class State : uint8_t { waiting, running, done };

  Bytes source;
  uint64_t begin = 0;
  uint64_t end = 0;
  State state = State::waiting;
  Mapping data{nullptr, {0}};
  std::exception_ptr failure = {};
  uint64_t last_use = 0;
  uint64_t bytes_read = 0;

  uint64_t size() const { return end - begin; }
  bool is_used_up() const { return bytes_read >= size(); }
};

void ReadCache::Unmap::operator()(std::byte* data) const { munmap(data, size); }

ReadCache::ReadCache(unsigned readers, std::function<void()> check_cancelled)
    : check_cancelled_(std::move(check_cancelled)), lag_bytes_(uint64_t{readers + 2} << 22) {}

void ReadCache::close() noexcept {
  std::unique_lock lock(mutex_);
  is_closed_ = true;
  lock.unlock();
  has_queued_.notify_all();
  for (std::thread& fetcher : fetchers_) fetcher.join();
  fetchers_.clear();
  runs_.clear();
}

/// The run that holds `offset`. A new run reaches towards `end`, but not into the next run.
std::shared_ptr<ReadCache::Run> ReadCache::run_at(const Source& source, uint64_t offset, uint64_t end) {
  const auto next = runs_.upper_bound({source.bytes.get(), offset});
  if (next != runs_.begin()) {
    const std::shared_ptr<Run>& run = std::prev(next)->second;
    if (run->source == source.bytes && offset < run->end) return run;
  }
  const uint64_t begin = offset / source.page_bytes * source.page_bytes;
  const uint64_t limit =
      next != runs_.end() && next->second->source == source.bytes ? next->second->begin : source.bytes->size();
  auto run =
      std::make_shared<Run>(Run{.source = source.bytes,
                                .begin = begin,
                                .end = std::min({round_up(end, source.page_bytes), begin + source.run_bytes, limit}),
                                .last_use = ++uses_});
  runs_.emplace(std::pair(source.bytes.get(), begin), run);
  capacity_ =
      std::max(capacity_, source.window_bytes() + (uint64_t{16} << 20) + 2 * source.page_bytes * (source.streams - 1));
  held_bytes_ += run->size();
  evict(run->size());
  run->data = std::move(spare_);
  return run;
}

// A thread that reads or fetches a run keeps it alive. A run that is still wanted is evicted only if readers have left
// many behind.
void ReadCache::evict(uint64_t wanted_size) {
  constexpr size_t kMostRuns = 1024;
  while (held_bytes_ > capacity_ || runs_.size() > kMostRuns) {
    const auto oldest = std::ranges::min_element(
        runs_, {}, [](const auto& item) { return std::pair(!item.second->is_used_up(), item.second->last_use); });
    Run& run = *oldest->second;
    if (!run.is_used_up() && held_bytes_ <= capacity_ + lag_bytes_ && runs_.size() <= kMostRuns) return;
    held_bytes_ -= run.size();
    if (oldest->second.use_count() == 1 && run.size() == wanted_size) spare_ = std::move(run.data);
    runs_.erase(oldest);
  }
}

void ReadCache::queue(const Source& source, uint64_t offset, uint64_t end, uint64_t run_bytes) {
  check_cancelled_();
  const std::lock_guard lock(mutex_);
  while (offset < std::min(end, source.bytes->size())) {
    const uint64_t uses = uses_;
    const std::shared_ptr<Run> run = run_at(source, offset, offset + run_bytes);
    offset = run->end;
    if (uses == uses_) continue;  // The run was in the cache already.
    queue_.push_back(run);
    has_queued_.notify_one();
    try {
      if (fetchers_.size() < source.at_once) fetchers_.emplace_back([this] { fetch_queued(); });
    } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch): a reader fetches what no thread has begun.
    }
  }
}

void ReadCache::fetch(Run& run, std::unique_lock<std::mutex>& lock) {
  run.state = Run::State::running;
  lock.unlock();
  try {
    if (!run.data) {
      void* const data = mmap(nullptr, run.size(), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
      if (data == MAP_FAILED) throw std::bad_alloc();
      run.data = Mapping(static_cast<std::byte*>(data), {run.size()});
    }
    run.source->read(run.begin, {run.data.get(), run.size()});
  } catch (const std::exception&) {
    run.failure = std::current_exception();
  }
  lock.lock();
  run.state = Run::State::done;
  has_fetched_.notify_all();
}

void ReadCache::fetch_queued() {
  for (std::unique_lock lock(mutex_);;) {
    has_queued_.wait(lock, [&] { return is_closed_ || !queue_.empty(); });
    if (is_closed_) return;
    const std::shared_ptr<Run> run = queue_.front().lock();
    queue_.pop_front();
    if (run && run->state == Run::State::waiting) fetch(*run, lock);
  }
}

void ReadCache::read(const Source& source, uint64_t offset, ByteSpan out, uint64_t least_bytes) {
  const uint64_t end = offset + out.size();
  const uint64_t fetched_end = std::max(end, offset / source.page_bytes * source.page_bytes + least_bytes);
  while (offset < end) {
    check_cancelled_();
    std::unique_lock lock(mutex_);
    const std::shared_ptr<Run> run = run_at(source, offset, fetched_end);
    run->last_use = ++uses_;
    if (run->state == Run::State::waiting) fetch(*run, lock);
    while (!has_fetched_.wait_for(lock, Interrupt::kInterval, [&] { return run->state == Run::State::done; })) {
      lock.unlock();
      check_cancelled_();
      lock.lock();
    }
    const uint64_t size = std::min(end, run->end) - offset;
    lock.unlock();
    if (run->failure) std::rethrow_exception(run->failure);
    std::memcpy(out.last(end - offset).data(), run->data.get() + (offset - run->begin), size);
    offset += size;
    // The lock also orders this copy before the buffer's next use.
    lock.lock();
    run->bytes_read += size;
  }
}

}  // namespace pt2kit
