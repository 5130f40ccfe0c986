#pragma once

#include "formats/io/buffer.h"
#include "formats/packed/chunk_codec.h"

namespace pt2kit {

/// Finds the words of one chunk that change. The chunk may be compared piece by piece, and a piece that is left out
/// counts as unchanged.
class ChunkDifference {
 public:
  /// `chunk` is the range of the tensor that the chunk holds.
  ChunkDifference(DType dtype, Range chunk);

  /// Compares the old and the new values of a range of the tensor. The ranges must ascend.
  void add(Range piece, const std::byte* before, const std::byte* after);
  /// Like `add`, and then gives `before` the new values, while they are still in the cache.
  void add_and_update(Range piece, std::byte* before, const std::byte* after);

  /// How far the changes move the tensor's checksum.
  uint64_t checksum_change() const { return checksum_change_; }
  CodedChunk encode(int64_t row_length) const;
  /// Every change with its position.
  DecodedChunk listed() const;

 private:
  template <typename T>
  void add_words(Range words, const std::byte* before, const std::byte* after, std::byte* updated);
  void add_piece(Range piece, const std::byte* before, const std::byte* after, std::byte* updated);

  DType dtype_;
  Range chunk_;
  Buffer positions_;
  Buffer steps_;
  size_t count_ = 0;
  uint64_t checksum_change_ = 0;
};

}  // namespace pt2kit
