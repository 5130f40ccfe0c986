#pragma once

#include "gpu/memory_space.h"
#include "lib/plan/change_set.h"
#include "lib/plan/storage_plan.h"
#include "lib/resident/staged_delta.h"
#include "lib/resident/turn_gate.h"
#include "pt2kit/resident_model.h"

namespace pt2kit {

/// One storage in memory: all of it, or a window of a sharded table.
struct ResidentStorage {
  std::shared_ptr<MemorySpace> space;
  Allocation memory;
  uint64_t begin_byte = 0;  // Of the window in the whole storage.
  uint64_t size = 0;
  /// For a shard, the elements that deltas keep current: its rows, widened to whole chunks so that hashes can be
  /// checked.
  std::optional<Range> held = {};
  Range held_bytes = {0, INT64_MAX};

  /// The tiles of a plan for this storage, cut down to what is held.
  std::vector<StoragePlan::Tile> tiles_of(const StoragePlan& plan, uint64_t tile_bytes) const;
  DeviceView view(DType dtype, const Layout& layout) const;
};

/// Drops whatever is still queued on some spaces when an operation fails, before the memory that it writes is freed.
class PendingWrites {
 public:
  explicit PendingWrites(const std::map<std::string, std::shared_ptr<MemorySpace>>& spaces) : spaces_(spaces) {}
  PendingWrites(const PendingWrites&) = delete;
  PendingWrites& operator=(const PendingWrites&) = delete;
  ~PendingWrites();

  void finish();

 private:
  const std::map<std::string, std::shared_ptr<MemorySpace>>& spaces_;
  bool finished_ = false;
};

/// What a `ResidentModel` is.
class ResidentState {
 public:
  using SpaceOpener = std::function<std::shared_ptr<MemorySpace>(const Device&, unsigned threads)>;

  ResidentState(const Path& path, const LoadOptions& options, const Execution& execution,
                const SpaceOpener& open = open_space);

  std::unique_ptr<StagedDelta> prepare(const DeltaPaths& deltas, const DeltaOptions& options);
  /// Leaves the delta's staging with it, since giving host memory back can take longer than the pause.
  void commit(StagedDelta& delta);
  void release_staging();
  /// The result, when it is let go, makes the next commit wait for what the stream then holds.
  std::shared_ptr<void> watch(void* stream, int gpu) const;
  /// Fails if a commit stopped halfway.
  void check_usable() const;
  std::vector<std::optional<TensorStats>> stats();
  std::optional<std::string> version() const;

  /// As they were given, with each bare "cuda" made the current GPU.
  LoadOptions load_options;
  /// Describes the weights. Each has one home, whose bytes are the live memory.
  Archive archive;
  std::vector<size_t> models;
  std::map<std::string, std::shared_ptr<MemorySpace>> spaces;  // By device.
  std::map<size_t, ResidentStorage> storages;
  std::vector<ResidentTensor> tensors;
  std::vector<Target> targets;  // Of each of `tensors`.
  std::unordered_map<std::string, size_t> tensor_index;
  std::map<std::string, uint64_t> bytes_by_device;
  ChangeReport report;
  TurnGate gate;

 private:
  /// The tensors of one space that statistics read, as their indices and as views.
  struct Survey {
    std::vector<size_t> tensors;
    std::vector<DeviceView> views;
  };

  void lay_out(const LoadOptions& options, const SpaceOpener& open);
  void allocate(const std::map<size_t, std::string>& device_of);
  void fill(const ChangeSet& changes, bool verify, Job& job);
  /// Drafts every tile that changes, and plans the commits. The outcomes of `changes` are then complete.
  void stage(const ChangeSet& changes, StagedDelta& staged);
  /// Holds readers off while it runs the commits.
  void write(const StagedDelta& delta);
  void plan_surveys();

  Job job_;
  std::mutex updating_;  // Held by a prepare, which reads the live weights, and by a commit.
  // Prepared deltas know their model by this. They cannot by its address, which a later model may get too.
  std::shared_ptr<void> identity_ = std::make_shared<char>();
  uint64_t generation_ = 0;
  std::map<MemorySpace*, Survey> surveys_;  // Kept, since making them would take a good part of a GPU's time.
  std::atomic<bool> broken_ = false;
  mutable std::mutex version_mutex_;
};

}  // namespace pt2kit
