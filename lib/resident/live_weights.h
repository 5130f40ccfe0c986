#pragma once

#include "formats/io/output_file.h"
#include "formats/pt2/target.h"
#include "gpu/memory_space.h"
#include "lib/plan/storage_plan.h"
#include "pt2kit/resident_model.h"

namespace pt2kit {

/// By device.
using Spaces = std::map<std::string, std::shared_ptr<MemorySpace>>;

/// One storage in memory: all of it, or a window of a sharded table.
struct ResidentStorage {
  std::string device;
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

/// Where a loaded model's weights lie. Deltas change the bytes, and nothing that is written here.
struct LiveWeights {
  /// Each weight has one home, whose bytes are the live memory.
  Target target;
  std::vector<size_t> models;
  /// As they were given, with each bare "cuda" made the current GPU.
  LoadOptions options;
  Spaces spaces;
  std::map<size_t, ResidentStorage> storages;
  std::vector<ResidentTensor> tensors;
  std::vector<WeightId> ids;  // Of each of `tensors`.
  std::unordered_map<std::string, size_t> tensor_index;
  std::map<std::string, uint64_t> bytes_by_device;
  ChangeReport report;
  /// Who may read the files that it was loaded from.
  Readers readers;
};

/// Drops whatever is still queued on some spaces when an operation fails, before the memory that it writes is freed.
class PendingWrites {
 public:
  explicit PendingWrites(const Spaces& spaces) : spaces_(spaces) {}
  PendingWrites(const PendingWrites&) = delete;
  PendingWrites& operator=(const PendingWrites&) = delete;
  ~PendingWrites();

  void finish();

 private:
  const Spaces& spaces_;
  bool finished_ = false;
};

}  // namespace pt2kit
