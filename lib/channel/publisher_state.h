#pragma once

#include <mutex>
#include "lib/channel/next_version.h"
#include "lib/channel/weight_copy.h"

namespace pt2kit {

/// What a `Publisher` is.
class PublisherState {
 public:
  PublisherState(Path location, PublishOptions options);

  /// Plans again whenever another publisher takes the next entry first.
  PublishReport publish(const Publication& publication, const Execution& execution);

 private:
  // Each gives nothing if it lost the race.
  std::optional<PublishReport> try_publish(Operation& operation, const Publication& publication);
  std::optional<PublishReport> try_first(Operation& operation, const Place& place, const Publication& publication);
  std::optional<PublishReport> try_next(Operation& operation, const std::shared_ptr<Channel>& channel,
                                        const Publication& publication);

  void bring_copy_to(Operation& operation, const std::shared_ptr<Channel>& channel, const LogEntry& entry);
  void advance_copy(const Channel& channel, const LogEntry& entry, const std::shared_ptr<const PackedDelta>& delta,
                    const Job& job) noexcept;

  Path location_;
  PublishOptions options_;
  std::mutex mutex_;
  std::optional<WeightCopy> copy_;
};

}  // namespace pt2kit
