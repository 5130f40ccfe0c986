#pragma once

#include "formats/packed/chunk_codec.h"
#include "formats/packed/steps.h"
#include "gpu/kernels/move.h"

namespace pt2kit {

/// The decoded steps of one chunk, and the words of a tile that they are for.
struct TileChunk {
  DecodedChunk decoded;
  Range words;
  // These members mean the same as in `ChunkSteps`.
  uint64_t base_hash = 0;
  uint64_t result_hash = 0;
  uint64_t digest_factor = 0;

  bool is_full() const { return decoded.positions.empty() && !decoded.steps.empty(); }
};

/// The decoded steps of one tile, laid out to be sent in one piece: the positions of the listed chunks, counted from
/// the start of the tile; their steps; then the steps of each chunk that has one for every word.
class StepBlock {
 public:
  /// Steps that lie together, and their positions in the tile.
  struct Run {
    std::byte* steps;
    int64_t count;
    Positions positions;
  };

  /// The chunks must outlive the block.
  StepBlock(DType word, std::span<const TileChunk> chunks);

  size_t size() const { return size_; }
  void write(std::byte* out) const;

  // The next two methods take the address that the block was written to.
  std::vector<Run> runs_at(std::byte* block) const;
  std::vector<ChunkSteps> chunks_at(std::byte* block, std::byte* tile) const;

 private:
  struct Entry {
    const TileChunk& chunk;
    size_t positions_offset = 0;
    size_t steps_offset = 0;
  };

  DType word_;
  std::vector<Entry> chunks_;
  int64_t listed_words_ = 0;
  size_t listed_steps_offset_ = 0;
  size_t size_ = 0;
};

}  // namespace pt2kit
