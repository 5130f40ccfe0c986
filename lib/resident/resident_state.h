#pragma once

#include <atomic>
#include <mutex>
#include "formats/support/after_fork.h"
#include "lib/channel/channel_watch.h"
#include "lib/plan/plan.h"
#include "lib/resident/live_statistics.h"
#include "lib/resident/load.h"
#include "lib/resident/staged_delta.h"
#include "lib/resident/turn_gate.h"

namespace pt2kit {

/// The state behind a `ResidentModel`: live weights, and the turns that readers and updates take at them. Any thread
/// may call its methods.
class ResidentState {
 public:
  ResidentState(LiveWeights loaded, unsigned threads);
  ResidentState(const Path& path, const LoadOptions& options, const Execution& execution,
                const SpaceOpener& open = open_space);

  ResidentState(const Path& path, const std::vector<Slice>& slices, const LoadOptions& options,
                const Execution& execution, const SpaceOpener& open = open_space);

  std::unique_ptr<StagedDelta> prepare(const DeltaPaths& deltas, const DeltaOptions& options);
  std::unique_ptr<StagedDelta> prepare_pull(const Path& channel, const std::string& at, const DeltaOptions& options);
  std::unique_ptr<StagedDelta> prepare_pull(const Goal& goal, const DeltaOptions& options);
  /// Commits a delta, which keeps its staging, since giving host memory back can take longer than the pause.
  void commit(StagedDelta& delta);
  void release_staging();
  /// Once the result is destroyed, the next commit waits for all that was queued on the stream until then.
  std::shared_ptr<void> watch(void* stream, int gpu) const;
  /// Fails if a commit stopped halfway, or the weights are on a GPU and this is a forked child.
  void check_usable() const;
  std::vector<std::optional<TensorStats>> stats();
  VerifyReport verify();
  Provenance provenance() const;

  const LiveWeights weights;
  /// Readers share the gate, and a commit has it alone.
  TurnGate gate;

 private:
  /// A pull that leaves the weights at their entry. The caller holds `updating_`.
  std::unique_ptr<StagedDelta> idle_pull(uint64_t entry) const;
  Plan begin_plan(const DeltaOptions& options) const;
  std::unique_ptr<StagedDelta> stage(Operation& operation, Plan& plan, const DeltaOptions& options, bool is_direct);
  void write(StagedDelta& delta);
  void record_values(StagedDelta& delta) noexcept;
  void repair_in_child();

  Job job_;
  /// A prepared delta names its model by a weak pointer to this, because a later model may get this model's address.
  std::shared_ptr<void> identity_ = std::make_shared<char>();
  std::atomic<bool> broken_ = false;

  std::atomic<bool> is_writing_ = false;
  bool has_lost_gpus_ = false;
  TurnGate updating_;  // pt2kit holds this gate while it reads or writes the weights. It guards the next three members.
  uint64_t generation_ = 0;
  Expectations expected_;
  std::optional<LiveStatistics> statistics_;

  mutable std::mutex provenance_mutex_;
  Provenance provenance_;
  ChannelWatch watch_;  // The mutex of the provenance guards this too.
  AfterFork after_fork_{[this] { repair_in_child(); }};
};

}  // namespace pt2kit
