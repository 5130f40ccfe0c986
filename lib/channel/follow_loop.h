#pragma once

#include "lib/channel/status_writer.h"

namespace pt2kit {

/// What a follower keeps current: a replica's files, or live weights.
class Followed {
 public:
  Followed() = default;
  Followed(const Followed&) = delete;
  Followed& operator=(const Followed&) = delete;
  virtual ~Followed() = default;

  /// The value of PT2_DEST.
  virtual std::string destination() const = 0;
  /// The version that it has before any pull, as far as that can be found.
  virtual Provenance present() = 0;
  /// Whether it is known, without opening anything, to hold an entry.
  virtual bool holds(const std::string& entry_id) const = 0;
  virtual PullReport pull(const Goal& goal) = 0;
  /// Whether the hooks have succeeded for the entry that it holds.
  virtual bool is_served(const std::string& entry_id) const = 0;
  virtual void record_served(const std::string& entry_id) = 0;
  /// Whether a later version can end a refusal.
  virtual bool outlives_refusals() const = 0;
  /// More members for the status file.
  virtual Json status_details() const { return Json::object(); }
};

/// Brings something to a channel's version, runs the hooks, and keeps its status.
class FollowLoop {
 public:
  /// All arguments must outlive the loop. It is for a single pull unless `is_following`.
  FollowLoop(const Path& channel, Followed& followed, const FollowOptions& options, bool is_following,
             const Execution& execution);

  PullReport pull_once();
  [[noreturn]] void follow();

 private:
  /// Returns nothing if there was nothing to do.
  std::optional<PullReport> step();
  std::optional<PullReport> reach_goal();
  std::optional<PullReport> pull(const Goal& goal);
  void run_hooks(PullReport& report);
  void write_status(const std::string& state, const std::optional<std::string>& error = {});
  bool may_pass(ErrorKind kind) const;
  /// Polls once, and returns the trouble that it met.
  std::optional<Error> poll(bool& is_first);

  const Path& channel_;
  Followed& followed_;
  const FollowOptions& options_;
  const Execution& execution_;
  ChannelWatch watch_;
  StatusWriter status_;
  std::optional<Delay> delay_;
  std::optional<Error> hook_failure_;
  std::optional<Error> status_failure_;
  /// The last entry that was refused, which is not fetched again.
  std::optional<std::pair<std::string, Error>> refusal_;
};

}  // namespace pt2kit
