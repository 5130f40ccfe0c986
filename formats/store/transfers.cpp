#include "formats/store/transfers.h"

#include <malloc.h>
#include <algorithm>
#include <cstring>
#include "formats/support/fail.h"
#include "formats/support/stopwatch.h"

namespace pt2kit {
namespace {

constexpr uint64_t kRunBytes = uint64_t{4} << 20;
constexpr uint64_t kMostAheadBytes = 6 * kRunBytes;
constexpr uint64_t kCacheBytes = 10 * kRunBytes;
constexpr size_t kMostRuns = 1024;

}  // namespace

/// Some pages that are fetched together.
struct Transfers::Run {
  enum class State : uint8_t { waiting, running, done };

  Bytes source;
  uint64_t begin = 0;
  uint64_t end = 0;
  State state = State::waiting;
  RunData data = {};
  std::exception_ptr failure = {};
  uint64_t last_use = 0;
  uint64_t bytes_read = 0;

  bool is_used_up() const { return bytes_read >= end - begin; }
};

class Transfers::Cached final : public ByteSource {
 public:
  Cached(std::shared_ptr<Transfers> transfers, Bytes slow, uint64_t page_bytes)
      : ByteSource(slow->name(), slow->size()),
        transfers_(std::move(transfers)),
        slow_(std::move(slow)),
        page_bytes_(page_bytes) {}

 private:
  // Data that is fetched ahead may never be wanted, so it stays small beside the data that was read.
  void read_within(uint64_t offset, ByteSpan out) const override {
    const bool is_bulk = out.size() >= (32 << 10);
    const uint64_t ahead =
        std::min(is_bulk ? (bulk_bytes_ += out.size()) / 2 / kRunBytes * kRunBytes : 0, kMostAheadBytes);
    // A thread that lags behind the others must not ask again for what they have used up.
    const uint64_t frontier = frontier_;
    const bool is_near = offset < frontier && frontier - offset < kMostAheadBytes + transfers_->lag_bytes_;
    if (ahead > 0 && (!is_near || offset + ahead > frontier)) {
      frontier_ = offset + ahead;
      transfers_->queue_ahead(slow_, std::max(is_near ? frontier : 0, round_up(offset + out.size(), page_bytes_)),
                              offset + ahead, page_bytes_);
    }
    transfers_->read(slow_, page_bytes_, offset, out);
  }

  std::shared_ptr<Transfers> transfers_;
  Bytes slow_;
  uint64_t page_bytes_;
  mutable std::atomic<uint64_t> bulk_bytes_ = 0;
  mutable std::atomic<uint64_t> frontier_ = 0;
};

Transfers::Transfers(const Job& job) : job_(&job), lag_bytes_((job.threads() + 2) * kRunBytes) {}

Bytes Transfers::cached(Bytes slow, uint64_t page_bytes) {
  return std::make_shared<Cached>(shared_from_this(), std::move(slow), page_bytes);
}

void Transfers::close() noexcept {
  std::unique_lock lock(mutex_);
  is_closed_ = true;
  lock.unlock();
  changed_.notify_all();
  for (std::thread& fetcher : fetchers_) fetcher.join();
  runs_.clear();
  spare_buffers_.clear();
  // Each fetcher had an arena of its own, which would keep its buffers for as long as a server runs.
  if (!fetchers_.empty()) malloc_trim(0);
  fetchers_.clear();
}

void Transfers::check_cancelled() const {
  if (is_closed_) fail_cancelled("the operation that opened it has ended");
  job_->check_cancelled();
}

void Transfers::pause(double seconds) const {
  for (const Stopwatch watch; watch.seconds() < seconds; job_->pause(0.01)) check_cancelled();
}

void Transfers::for_each(size_t count, const std::function<void(size_t)>& task) const {
  Job({.threads = kRequests}).for_each(count, [&](size_t index) {
    check_cancelled();
    task(index);
  });
}

/// The run that holds `offset`. A new run reaches towards `end`, but not into the next run.
std::shared_ptr<Transfers::Run> Transfers::run_at(const Bytes& slow, uint64_t offset, uint64_t end,
                                                  uint64_t page_bytes) {
  const auto next = runs_.upper_bound({slow.get(), offset});
  if (next != runs_.begin()) {
    const std::shared_ptr<Run>& run = std::prev(next)->second;
    if (run->source == slow && offset < run->end) return run;
  }
  const uint64_t begin = offset / page_bytes * page_bytes;
  const uint64_t limit = next != runs_.end() && next->second->source == slow ? next->second->begin : slow->size();
  auto run = std::make_shared<Run>(
      Run{.source = slow,
          .begin = begin,
          .end = std::min({round_up(end, page_bytes), begin + round_up(kRunBytes, page_bytes), limit}),
          .last_use = ++uses_});
  runs_.emplace(RunKey(slow.get(), begin), run);
  held_bytes_ += run->end - run->begin;
  evict();
  return run;
}

// A thread that reads or fetches a run keeps it alive. A run that is still wanted is evicted only if readers have left
// many behind.
void Transfers::evict() {
  while (held_bytes_ > kCacheBytes || runs_.size() > kMostRuns) {
    const auto oldest = std::ranges::min_element(
        runs_, {}, [](const auto& item) { return std::pair(!item.second->is_used_up(), item.second->last_use); });
    if (!oldest->second->is_used_up() && held_bytes_ <= kCacheBytes + lag_bytes_ && runs_.size() <= kMostRuns) return;
    Run& run = *oldest->second;
    held_bytes_ -= run.end - run.begin;
    if (oldest->second.use_count() == 1 && run.end - run.begin == kRunBytes && run.data &&
        spare_buffers_.size() < kMostAheadBytes / kRunBytes)
      spare_buffers_.push_back(std::move(run.data));
    runs_.erase(oldest);
  }
}

void Transfers::queue_ahead(const Bytes& slow, uint64_t offset, uint64_t end, uint64_t page_bytes) {
  check_cancelled();
  const std::lock_guard lock(mutex_);
  while (offset < std::min(end, slow->size())) {
    const uint64_t uses = uses_;
    const std::shared_ptr<Run> run = run_at(slow, offset, offset + kRunBytes, page_bytes);
    offset = run->end;
    if (uses == uses_) continue;  // The run was in the cache already.
    queue_.push_back(run);
    changed_.notify_all();
    try {
      if (fetchers_.size() < kMostAheadBytes / kRunBytes) fetchers_.emplace_back([this] { fetch_queued(); });
    } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch)
                                          // A reader fetches what no other thread has begun.
    }
  }
}

void Transfers::fetch(Run& run, std::unique_lock<std::mutex>& lock) {
  run.state = Run::State::running;
  if (run.end - run.begin == kRunBytes && !spare_buffers_.empty()) {
    run.data = std::move(spare_buffers_.back());
    spare_buffers_.pop_back();
  }
  lock.unlock();
  try {
    // NOLINTNEXTLINE(modernize-avoid-c-arrays)
    if (!run.data) run.data = std::make_unique_for_overwrite<std::byte[]>(run.end - run.begin);
    run.source->read(run.begin, {run.data.get(), run.end - run.begin});
  } catch (const std::exception&) {
    run.failure = std::current_exception();
  }
  lock.lock();
  run.state = Run::State::done;
  changed_.notify_all();
}

void Transfers::fetch_queued() {
  for (std::unique_lock lock(mutex_);;) {
    changed_.wait(lock, [&] { return is_closed_ || !queue_.empty(); });
    if (is_closed_) return;
    const std::shared_ptr<Run> run = queue_.front().lock();
    queue_.pop_front();
    if (run && run->state == Run::State::waiting) fetch(*run, lock);
  }
}

void Transfers::read(const Bytes& slow, uint64_t page_bytes, uint64_t offset, ByteSpan out) {
  const uint64_t end = offset + out.size();
  while (offset < end) {
    check_cancelled();
    std::unique_lock lock(mutex_);
    const std::shared_ptr<Run> run = run_at(slow, offset, end, page_bytes);

    run->last_use = ++uses_;
    if (run->state == Run::State::waiting) fetch(*run, lock);
    while (!changed_.wait_for(lock, Interrupt::kInterval, [&] { return run->state == Run::State::done; })) {
      lock.unlock();
      check_cancelled();
      lock.lock();
    }
    const uint64_t size = std::min(end, run->end) - offset;
    run->bytes_read += size;
    lock.unlock();
    if (run->failure) std::rethrow_exception(run->failure);
    std::memcpy(out.last(end - offset).data(), run->data.get() + (offset - run->begin), size);
    offset += size;
  }
}

}  // namespace pt2kit
