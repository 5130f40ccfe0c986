#pragma once

// The coding of one chunk of a packed delta. man/pt2-formats.5.md is its specification.

#include "formats/io/bytes.h"
#include "formats/tensor/dtype.h"
#include "formats/tensor/layout.h"

namespace pt2kit {

enum class ChunkMode : uint8_t { unchanged, sparse, rows, dense };

struct CodedChunk {
  ChunkMode mode = ChunkMode::unchanged;
  uint32_t changed = 0;  // The number of words that change. A complex element is two words.
  std::string payload;
};

/// The words of a chunk that change, and the step that each takes.
struct ChangedWords {
  std::span<const uint32_t> positions;  // The positions ascend, and count from the start of the chunk.
  const std::byte* steps = nullptr;
};

/// Codes the changes of the chunk that holds `range` of a tensor, in whichever mode is smallest.
CodedChunk encode_chunk(DType dtype, ChangedWords changes, Range range, int64_t row_length);

/// The steps of a chunk's words, listed or in full, whichever is smaller. A complex element is two words.
struct DecodedChunk {
  /// The positions ascend. They are empty if there is a step for every word, or for none.
  std::vector<uint32_t> positions;
  std::vector<std::byte> steps;

  size_t bytes() const { return positions.size() * sizeof(uint32_t) + steps.size(); }
};

/// Decodes a chunk of `count` elements. Fails on a malformed payload.
DecodedChunk decode_chunk(DType dtype, ChunkMode mode, std::string_view payload, int64_t count);

/// The steps of the words that lie in `runs`, with positions that count only those words. The runs are sorted ranges of
/// words, counted from the start of the chunk.
DecodedChunk steps_within(DType dtype, const DecodedChunk& chunk, std::span<const Range> runs);

/// Turns each step into the one that undoes it.
void reverse_steps(DType dtype, DecodedChunk& chunk);
uint64_t hash_of(ConstByteSpan data);

}  // namespace pt2kit
