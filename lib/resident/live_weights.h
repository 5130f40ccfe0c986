#pragma once

#include "formats/io/output_file.h"
#include "formats/target/target.h"
#include "gpu/memory_space.h"
#include "lib/edit/edit.h"
#include "pt2kit/resident_model.h"

namespace pt2kit {

/// The memory space of each device.
using Spaces = std::map<std::string, std::shared_ptr<MemorySpace>>;

/// A storage that lies in memory whole.
struct ResidentStorage {
  std::string device;
  uint64_t size = 0;
  std::shared_ptr<MemorySpace> space = {};
  Allocation memory = {};

  DeviceView view(DType dtype, const Layout& layout) const {
    return {memory.get() + bytes_of(layout.offset, dtype), dtype, {layout.shape, layout.strides}};
  }
};

/// One box of a tensor in memory, which is the caller's or a shard's own.
struct LiveSlice {
  Box box;
  /// The view holds the box's elements and no others. `view.base` is the first byte of `memory`.
  DeviceView view;
  std::string device;
  std::shared_ptr<MemorySpace> space = {};
  Allocation memory = {};
};

/// A tensor of which memory holds some slices.
struct SlicedTensor {
  std::vector<WeightId> ids;  // All the names of the tensor.
  std::vector<LiveSlice> slices;
};

/// What is known of the values that one storage should hold.
struct ExpectedValues {
  uint64_t memory_checksum = 0;
  ChunkHashes chunk_hashes = {};
};

/// The expected values of each storage.
using Expectations = std::map<size_t, ExpectedValues>;

/// Where a loaded model's weights lie. Deltas change the weights' bytes, and no member of this struct.
struct LiveWeights {
  /// Each weight has one view, whose bytes are the live memory. A sliced tensor is row-major in a storage of its own.
  Target target;
  std::vector<size_t> models;
  /// The options of the load, with each bare "cuda" made the current GPU.
  LoadOptions options;
  Spaces spaces;
  // Both maps are keyed by the index of the target's storage. A storage that is in neither map is not held.
  std::map<size_t, ResidentStorage> storages;
  std::map<size_t, SlicedTensor> sliced;
  std::vector<ResidentTensor> tensors;
  std::vector<WeightId> ids;  // There is an id for each of `tensors`.
  std::unordered_map<std::string, size_t> tensor_index;
  std::vector<ResidentTensor> converted;
  std::map<std::string, uint64_t> bytes_by_device;
  ChangeReport report;
  /// Who may read the files that the weights were loaded from.
  Readers readers;
  Expectations as_loaded;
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
