#pragma once

#include <list>
#include <mutex>

#include "gpu/accelerator.h"

namespace pt2kit {

/// The work that readers queued on one GPU under leases that have ended, and that may not have run yet.
class QueuedReads : public std::enable_shared_from_this<QueuedReads> {
 public:
  explicit QueuedReads(std::shared_ptr<Accelerator> accelerator) : accelerator_(std::move(accelerator)) {}

  /// When the result is let go, all that the stream then holds counts as such work. Neither step waits. Fails if the
  /// stream is not this GPU's.
  std::shared_ptr<void> watch(ReaderStream stream);
  /// Holds back the stream's later work until all that counts so far has run.
  void put_before(Stream& stream);

 private:
  class Watch;
  /// A list, so that an event moves from one to another with no allocation.
  using Events = std::list<std::unique_ptr<Event>>;

  Events take_event();

  std::shared_ptr<Accelerator> accelerator_;
  std::mutex mutex_;
  Events pending_;  // Oldest first.
  Events idle_;
  bool has_unmarked_work_ = false;  // No event could be recorded after it, so only the whole device can be waited for.
};

}  // namespace pt2kit
