#pragma once

#include "lib/channel/follow_loop.h"

namespace pt2kit {

/// A replica's file or folder, as a follower keeps it current.
class Replica final : public Followed {
 public:
  /// The options and the execution must outlive the replica.
  Replica(const Path& given, const PullOptions& options, const Execution& execution);

  std::string destination() const override { return path_.string(); }
  Provenance present() override;
  bool holds(const std::string& entry_id) const override { return !state_.empty() && state_ == state_at(entry_id); }
  PullReport pull(const Goal& goal) override;
  bool is_served(const std::string& entry_id) const override;
  void record_served(const std::string& entry_id) override;
  bool outlives_refusals() const override { return false; }

 private:
  /// A text that changes with the entry, and once another program has changed the replica.
  std::string state_at(const std::string& entry_id) const;

  Path path_;
  const PullOptions& options_;
  const Execution& execution_;
  std::string state_;
  std::string served_entry_;  // This stands in for the record of the hook, if the disk has no room for that.
};

}  // namespace pt2kit
