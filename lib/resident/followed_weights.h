#pragma once

#include "lib/channel/follow_loop.h"
#include "lib/resident/resident_state.h"

namespace pt2kit {

/// Live weights, as a follower keeps them current. The version that they have at first counts as served.
class FollowedWeights final : public Followed {
 public:
  FollowedWeights(ResidentState& state, const DeltaOptions& rules)
      : state_(state), rules_(rules), served_(state.provenance().channel_entry) {}

  std::string destination() const override { return {}; }
  Provenance present() override { return state_.provenance(); }
  bool holds(const std::string& entry_id) const override {
    return pulled_ == entry_id && state_.provenance() == after_pull_;
  }

  PullReport pull(const Goal& goal) override {
    const std::optional<std::string> previous = state_.provenance().version;
    const std::unique_ptr<StagedDelta> staged = state_.prepare_pull(goal, rules_);
    state_.commit(*staged);
    pulled_ = goal.channel->entry_id_of(goal.entry);
    after_pull_ = staged->provenance;
    if (!staged->is_idle) served_.clear();
    return {.version = goal.entry.version,
            .previous_version = previous,
            .way = staged->way,
            .bytes_read = staged->bytes_read,
            .warnings = std::move(staged->report.warnings)};
  }

  bool is_served(const std::string& entry_id) const override { return served_ == entry_id; }
  void record_served(const std::string& entry_id) override { served_ = entry_id; }
  bool outlives_refusals() const override { return true; }

 private:
  ResidentState& state_;
  const DeltaOptions& rules_;
  std::string served_;
  // Weights that take only part of a version record no entry, so the follower remembers what it pulled.
  std::string pulled_;
  Provenance after_pull_;
};

}  // namespace pt2kit
