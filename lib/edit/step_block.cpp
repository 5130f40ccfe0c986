#include "lib/edit/step_block.h"

#include <algorithm>
#include <utility>

#include "formats/support/fail.h"

namespace pt2kit {

StepBlock::StepBlock(DType word, std::span<const TileChunk> chunks) : word_(word) {
  for (const TileChunk& chunk : chunks) chunks_.push_back({chunk});
  const auto place = [&](size_t bytes) { return std::exchange(size_, size_ + bytes); };
  const auto align = [&] { return size_ = round_up<size_t>(size_, kAccessBytes); };
  for (Placed& placed : chunks_) {
    placed.positions_offset = place(std::span(placed.chunk.decoded.positions).size_bytes());
    listed_words_ += std::ssize(placed.chunk.decoded.positions);
  }
  listed_steps_offset_ = align();
  for (Placed& placed : chunks_) {
    if (!placed.chunk.is_full()) placed.steps_offset = place(placed.chunk.decoded.steps.size());
  }
  align();
  for (Placed& placed : chunks_) {
    if (placed.chunk.is_full()) placed.steps_offset = place(placed.chunk.decoded.steps.size());
  }
}

void StepBlock::write(std::byte* out) const {
  for (const Placed& placed : chunks_) {
    std::ranges::transform(
        placed.chunk.decoded.positions, reinterpret_cast<uint32_t*>(out + placed.positions_offset),
        [first = static_cast<uint32_t>(placed.chunk.words.first)](uint32_t at) { return first + at; });
    std::ranges::copy(placed.chunk.decoded.steps, out + placed.steps_offset);
  }
}

std::vector<StepBlock::Run> StepBlock::runs_at(std::byte* block) const {
  std::vector<Run> runs;
  if (listed_words_ > 0)
    runs.push_back({block + listed_steps_offset_, listed_words_, {.ids = reinterpret_cast<const uint32_t*>(block)}});
  for (const Placed& placed : chunks_) {
    if (placed.chunk.is_full())
      runs.push_back({block + placed.steps_offset, placed.chunk.words.count, {.origin = placed.chunk.words.first}});
  }
  return runs;
}

std::vector<ChunkSteps> StepBlock::chunks_at(const std::byte* block, std::byte* tile) const {
  std::vector<ChunkSteps> all;
  for (const Placed& placed : chunks_) {
    all.push_back({.values = tile + bytes_of(placed.chunk.words.first, word_),
                   .positions = placed.chunk.is_full()
                                    ? nullptr
                                    : reinterpret_cast<const uint32_t*>(block + placed.positions_offset),
                   .steps = block + placed.steps_offset,
                   .first_position = static_cast<uint32_t>(placed.chunk.words.first),
                   .word_count = static_cast<uint32_t>(placed.chunk.words.count),
                   .step_count = static_cast<uint32_t>(placed.chunk.decoded.steps.size() / size_of(word_)),
                   .base_hash = placed.chunk.base_hash,
                   .result_hash = placed.chunk.result_hash,
                   .digest_factor = placed.chunk.digest_factor});
  }
  return all;
}

}  // namespace pt2kit
