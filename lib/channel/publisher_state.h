#pragma once

#include <mutex>
#include "formats/support/after_fork.h"
#include "lib/channel/parts/part_maker.h"
#include "lib/channel/publish_attempt.h"

namespace pt2kit {

/// The state behind a `Publisher`.
class PublisherState {
 public:
  PublisherState(Path location, PublishOptions options);

  /// Plans again whenever another publisher takes the next entry first.
  PublishReport publish(const Publication& publication, const Execution& execution);

  // A part is prepared under a lock of its own, so that a trainer need not wait for the commit of the part before.
  std::shared_ptr<RankPart> prepare_part(const Path& slices, const NewVersion& version, const Execution& execution);
  std::shared_ptr<RankPart> prepare_next_part(const Path& slices, const NewVersion& version,
                                              const Execution& execution);
  PublishReport commit_parts(const std::vector<std::string>& descriptions, const NewVersion& version,
                             const Execution& execution);

 private:
  /// The ways to store a version, in the order in which damage makes a publisher try them.
  enum class Way : uint8_t { as_change, into_last_layout, afresh };

  /// Memory that one thread at a time may use.
  template <typename Memory>
  struct Guarded {
    /// Waits for the memory, in a way that can be cancelled. It is the caller's until the result is dropped.
    std::shared_ptr<void> hold(const Execution& execution) {
      for (const Job waiting(execution, thread_interrupt()); !mutex.try_lock();) waiting.pause(0.005);
      is_held = true;
      return {nullptr, [this](void*) {
                is_held = false;
                mutex.unlock();
              }};
    }

    Memory value;
    std::mutex mutex;
    std::atomic<bool> is_held = false;
    // A child that is forked during a publish abandons what it remembers, which may be half changed.
    AfterFork after_fork{[this] {
      std::construct_at(&mutex);
      if (is_held.exchange(false)) std::construct_at(&value);
    }};
  };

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

  std::optional<PublishReport> try_parts(Operation& operation, const std::shared_ptr<Channel>& channel,
                                         const Publication& publication);

  bool is_stored_afresh(Operation& operation, Channel& channel, const Publication& publication) const;
  void check_same_channel(const Channel* channel) const;
  void check_same_history(Channel& channel, const Publication& publication, Progress& progress);
  void go_round(const Error& damage, const Publication& publication, Progress& progress);

  Path location_;
  PublishOptions options_;
  Guarded<PublisherMemory> memory_guard_;
  PublisherMemory& memory_ = memory_guard_.value;
  std::string channel_id_;  // The identity of the channel, once the publisher has written to it.
  Guarded<RankMemory> rank_;
};

}  // namespace pt2kit
