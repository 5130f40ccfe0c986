#include "gpu/queued_reads.h"

#include <thread>

namespace pt2kit {

/// Watches one lease's stream. Everything that can fail is tried in the constructor, where the reader can be told.
class QueuedReads::Watch {
 public:
  Watch(std::shared_ptr<QueuedReads> reads, ReaderStream stream)
      : reads_(std::move(reads)),
        stream_(stream),
        capture_at_start_(reads_->accelerator_->capture_of(stream)),
        event_(reads_->take_event()) {
    if (!capture_at_start_) event_.front()->record(stream_);
  }
  Watch(const Watch&) = delete;
  Watch& operator=(const Watch&) = delete;

  ~Watch() {
    const bool is_recorded = record_end();
    const std::lock_guard lock(reads_->mutex_);
    reads_->pending_.splice(reads_->pending_.end(), event_);
    reads_->has_unrecorded_work_ |= !is_recorded;
  }

 private:
  /// Whether the event now follows all that the stream was given to run.
  bool record_end() noexcept {
    try {
      const Accelerator& accelerator = *reads_->accelerator_;
      if (accelerator.is_per_thread(stream_) && std::this_thread::get_id() != thread_) return false;
      // An event that is recorded during a capture would become a part of the reader's graph. A capture runs nothing.
      if (const auto capture = accelerator.capture_of(stream_)) return capture == capture_at_start_;
      event_.front()->record(stream_);
      return true;
    } catch (const std::exception&) {
      return false;
    }
  }

  std::shared_ptr<QueuedReads> reads_;
  ReaderStream stream_;
  std::thread::id thread_ = std::this_thread::get_id();
  std::optional<uint64_t> capture_at_start_;
  Events event_;
};

std::shared_ptr<void> QueuedReads::watch(ReaderStream stream) {
  return std::make_shared<Watch>(shared_from_this(), stream);
}

QueuedReads::Events QueuedReads::take_event() {
  const std::lock_guard lock(mutex_);
  if (idle_.empty() && !pending_.empty() && pending_.front()->has_passed())
    idle_.splice(idle_.end(), pending_, pending_.begin());
  if (idle_.empty()) idle_.push_back(accelerator_->make_event());
  Events one;
  one.splice(one.end(), idle_, idle_.begin());
  return one;
}

void QueuedReads::wait() noexcept {
  const std::lock_guard lock(mutex_);
  try {
    if (has_unrecorded_work_) accelerator_->wait_for_all();
    for (const std::unique_ptr<Event>& event : pending_) event->wait();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): a GPU that has failed runs no more work.
  }
}

void QueuedReads::put_before(RawStream& stream) {
  const std::lock_guard lock(mutex_);
  if (has_unrecorded_work_) accelerator_->wait_for_all();
  has_unrecorded_work_ = false;
  for (auto next = pending_.begin(); next != pending_.end();) {
    const auto event = next++;
    if ((*event)->has_passed()) {
      idle_.splice(idle_.end(), pending_, event);
    } else {
      stream.follow(**event);
    }
  }
}

}  // namespace pt2kit
