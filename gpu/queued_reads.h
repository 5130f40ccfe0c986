#pragma once

#include <list>
#include <mutex>

#include "gpu/accelerator.h"

namespace pt2kit {

/// The work that readers queued on one GPU under leases that have ended, and that may not have run yet.
class QueuedReads : public std::enable_shared_from_this<QueuedReads> {
 public:
  explicit QueuedReads(std::shared_ptr<Accelerator> accelerator) : accelerator_(std::move(accelerator)) {}

  /// When the result is released, all the work that the stream then holds counts as a reader's work. Neither call
  /// waits. Fails if the stream is not this GPU's.
  std::shared_ptr<void> watch(ReaderStream stream);
  /// Holds back the stream's later work until the readers' work so far has run.
  void put_before(RawStream& stream);
  /// Waits, as far as the GPU still answers, until the readers' work so far has run.
  void wait() noexcept;

 private:
  class Watch;
  /// The events are in lists, so that an event moves from one list to another with no allocation.
  using Events = std::list<std::unique_ptr<Event>>;

  Events take_event();

  std::shared_ptr<Accelerator> accelerator_;
  std::mutex mutex_;
  Events pending_;  // The oldest event comes first.
  Events idle_;
  bool has_unrecorded_work_ = false;  // Some work has no event after it, so only a wait for the whole device covers it.
};

}  // namespace pt2kit
