#pragma once

#include <mutex>
#include "formats/support/after_fork.h"
#include "lib/channel/next_version.h"
#include "lib/channel/weight_copy.h"

namespace pt2kit {

/// The state behind a `Publisher`.
class PublisherState {
 public:
  PublisherState(Path location, PublishOptions options);

  /// Plans again whenever another publisher takes the next entry first.
  PublishReport publish(const Publication& publication, const Execution& execution);

 private:
  // Each of these attempts returns nothing if it lost the race.
  std::optional<PublishReport> try_publish(Operation& operation, const Publication& publication);
  std::optional<PublishReport> try_first(Operation& operation, const StoreAddress& address,
                                         const Publication& publication);
  std::optional<PublishReport> try_next(Operation& operation, const std::shared_ptr<Channel>& channel,
                                        const Publication& publication);

  void bring_copy_to(Operation& operation, const std::shared_ptr<Channel>& channel, const LogEntry& entry);

  Path location_;
  PublishOptions options_;
  std::mutex mutex_;
  std::optional<WeightCopy> copy_;
  std::atomic<bool> is_publishing_ = false;
  // A child that is forked during a publish abandons the copy, which may be half changed.
  AfterFork after_fork_{[this] {
    std::construct_at(&mutex_);
    if (is_publishing_.exchange(false)) std::construct_at(&copy_);
  }};
};

}  // namespace pt2kit
