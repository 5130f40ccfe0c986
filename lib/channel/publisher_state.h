#pragma once

#include <mutex>
#include "formats/support/after_fork.h"
#include "lib/channel/publish_attempt.h"

namespace pt2kit {

/// The state behind a `Publisher`.
class PublisherState {
 public:
  PublisherState(Path location, PublishOptions options);

  /// Plans again whenever another publisher takes the next entry first.
  PublishReport publish(const Publication& publication, const Execution& execution);

 private:
  /// The ways to store a version, in the order in which damage makes a publisher try them.
  enum class Way : uint8_t { as_change, into_last_layout, afresh };

  /// How far one publish has come.
  struct Progress {
    Way way = Way::as_change;
    bool is_misfit = false;
    std::vector<std::string> warnings = {};
  };

  // Each of these attempts returns nothing if the publish must be tried again.
  std::optional<PublishReport> try_publish(Operation& operation, const Publication& publication, Progress& progress);
  std::optional<PublishReport> try_first(Operation& operation, const StoreAddress& address,
                                         const Publication& publication);
  std::optional<PublishReport> try_next(Operation& operation, const std::shared_ptr<Channel>& channel,
                                        const Publication& publication, Progress& progress);

  bool is_stored_afresh(Operation& operation, Channel& channel, const Publication& publication) const;
  void check_same_channel(const Channel* channel) const;
  void check_same_history(Channel& channel, const Publication& publication, Progress& progress);
  void go_round(const Error& damage, const Publication& publication, Progress& progress);

  Path location_;
  PublishOptions options_;
  std::mutex mutex_;
  std::string channel_id_;  // The identity of the channel, once the publisher has written to it.
  PublisherMemory memory_;
  std::atomic<bool> is_publishing_ = false;
  // A child that is forked during a publish abandons what it remembers, which may be half changed.
  AfterFork after_fork_{[this] {
    std::construct_at(&mutex_);
    if (is_publishing_.exchange(false)) std::construct_at(&memory_);
  }};
};

}  // namespace pt2kit
