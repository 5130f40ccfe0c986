#pragma once

#include "formats/packed/chunk_difference.h"
#include "gpu/memory_bytes.h"
#include "lib/pack/packing.h"

namespace pt2kit {

/// The comparison of one chunk.
struct ChunkTask {
  size_t tensor;
  std::vector<Range> pieces;  // The ranges of the chunk that may change.
  PackedChunk record = {};
  CodedChunk coded = {};
};

/// The chunks that one thread compares in one go. A task has several chunks only where that saves waits for a GPU.
class PackTask {
 public:
  PackTask(const Packing& packing, ChunkTask first);

  /// Takes the next chunk if it belongs with the task's others.
  bool try_add(ChunkTask& chunk);
  void run();

  std::vector<ChunkTask> chunks;
  bool is_finished = false;

 private:
  /// The new values of a piece, which the task has found by itself.
  struct NewValues {
    const std::byte* data = nullptr;
    const CastTally* tally = nullptr;  // The tally is null if the values have not been counted.
  };

  const Packing::Subject& subject_of(const ChunkTask& chunk) const { return packing_->subjects[chunk.tensor]; }
  const ValueReader* replacement_of(const ChunkTask& chunk) const;
  std::optional<GpuTensor> gpu_source_of(const ChunkTask& chunk) const;
  uint64_t room_for(const ChunkTask& chunk) const;

  void add_download(const GpuTensor& source, const ChunkTask& chunk);

  void compare_in_place();
  void download_and_compare();
  void compare(ChunkTask& chunk, NewValues downloaded) const;
  void compare_piece(ChunkTask& chunk, Range piece, NewValues found, ChunkDifference& difference) const;

  const Packing* packing_;
  DeviceReader* reader_ = nullptr;  // The reader of the GPU that has the new values of all the chunks, if one has.
  std::vector<Download> downloads_;
  uint64_t bytes_ = 0;
};

}  // namespace pt2kit
