#include "formats/store/transfers.h"

#include <algorithm>
#include "formats/store/network_settings.h"
#include "formats/support/fail.h"
#include "formats/support/stopwatch.h"

namespace pt2kit {

/// Decides how far to read ahead in one source. What is fetched ahead may never be wanted, so the distance grows only
/// with what was read.
class Transfers::Cached final : public ByteSource {
 public:
  Cached(std::shared_ptr<Transfers> transfers, Bytes slow, uint64_t page_bytes, bool is_remote, unsigned streams)
      : ByteSource(slow->name(), slow->size()),
        transfers_(std::move(transfers)),
        source_{std::move(slow), page_bytes, is_remote ? 8 * kMebibyte : 4 * kMebibyte,
                is_remote ? most_connections() : 6, streams},
        is_remote_(is_remote) {}

 private:
  static constexpr uint64_t kMebibyte = 1 << 20;

  /// The bulk reads since the reader last jumped.
  struct Streak {
    uint64_t begin = 0;
    uint64_t end = 0;
    uint64_t bytes = 0;
  };

  // A request costs as much time as several MiB do, so a bulk read never fetches less than one.
  void read_within(uint64_t offset, ByteSpan out) const override {
    const bool is_bulk = out.size() >= (32 << 10);
    if (is_bulk) read_ahead(offset, offset + out.size());
    transfers_->cache_.read(source_, offset, out, is_bulk && is_remote_ ? kMebibyte : 0);
  }

  /// Records a bulk read, and returns the distance to read ahead. A reader that skips gets a short one.
  uint64_t distance_after(uint64_t offset, uint64_t end) const {
    const uint64_t lag = transfers_->cache_.lag_bytes();
    if (streak_.bytes == 0 || offset + lag < streak_.end || offset > streak_.end + lag) streak_ = {offset, end, 0};
    streak_ = {std::min(streak_.begin, offset), std::max(streak_.end, end), streak_.bytes + end - offset};
    bulk_bytes_ += end - offset;
    const bool is_dense = streak_.bytes >= 2 * kMebibyte && 4 * streak_.bytes >= 3 * (streak_.end - streak_.begin);
    const uint64_t for_any_reader = std::min(bulk_bytes_ / (8 * kMebibyte) * 4 * kMebibyte, 24 * kMebibyte);
    const uint64_t wanted = transfers_->expects_whole_files_ ? UINT64_MAX
                            : is_dense && is_remote_         ? std::max(2 * streak_.bytes, for_any_reader)
                                                             : for_any_reader;
    return std::min(wanted, source_.window_bytes() / source_.streams);
  }

  void read_ahead(uint64_t offset, uint64_t end) const {
    const std::lock_guard lock(mutex_);
    const uint64_t distance = distance_after(offset, end);
    // A thread that lags behind the others must not ask again for what they have used up.
    const bool is_near =
        offset < frontier_ && frontier_ - offset < source_.window_bytes() + transfers_->cache_.lag_bytes();
    if (distance == 0 || (is_near && offset + distance <= frontier_)) return;
    // Each connection has a limit of its own, so even a short distance is spread over all of them.
    const uint64_t run_bytes =
        is_remote_
            ? round_up(divide_up<uint64_t>(std::min(distance, size()) * source_.streams, source_.at_once), kMebibyte)
            : source_.run_bytes;
    const uint64_t first = std::max(is_near ? frontier_ : 0, round_up(end, source_.page_bytes));
    frontier_ = offset + distance;
    transfers_->cache_.queue(source_, first, frontier_, run_bytes);
  }

  std::shared_ptr<Transfers> transfers_;
  ReadCache::Source source_;
  bool is_remote_;
  mutable std::mutex mutex_;
  mutable Streak streak_;
  mutable uint64_t bulk_bytes_ = 0;
  mutable uint64_t frontier_ = 0;
};

Bytes Transfers::cached(Bytes slow, uint64_t page_bytes, bool is_remote, unsigned streams) {
  return std::make_shared<Cached>(shared_from_this(), std::move(slow), page_bytes, is_remote, streams);
}

void Transfers::close() noexcept {
  is_closed_ = true;
  cache_.close();
}

void Transfers::check_cancelled() const {
  if (is_closed_) fail_cancelled("the operation that opened it has ended");
  job_->check_cancelled();
}

void Transfers::pause(double seconds) const {
  for (const Stopwatch watch; watch.seconds() < seconds; job_->pause(0.01)) check_cancelled();
}

void Transfers::for_each(size_t count, unsigned at_once, const std::function<void(size_t)>& task) const {
  Job({.threads = at_once}).for_each(count, [&](size_t index) {
    check_cancelled();
    task(index);
  });
}

}  // namespace pt2kit
