#include "lib/edit/step_block.h"

#include <algorithm>
#include <utility>

#include "formats/support/fail.h"

namespace pt2kit {

StepBlock::StepBlock(DType word, std::span<const TileChunk> chunks) : word_(word) {
  for (const TileChunk& chunk : chunks) chunks_.push_back({chunk});
  const auto reserve = [&](size_t bytes) { return std::exchange(size_, size_ + bytes); };
  const auto align = [&] { return size_ = round_up<size_t>(size_, kAccessBytes); };
  for (Entry& entry : chunks_) {
    entry.positions_offset = reserve(std::span(entry.chunk.decoded.positions).size_bytes());
    listed_words_ += std::ssize(entry.chunk.decoded.positions);
  }
  listed_steps_offset_ = align();
  for (Entry& entry : chunks_) {
    if (!entry.chunk.is_full()) entry.steps_offset = reserve(entry.chunk.decoded.steps.size());
  }
  align();
  for (Entry& entry : chunks_) {
    if (entry.chunk.is_full()) entry.steps_offset = reserve(entry.chunk.decoded.steps.size());
  }
}

void StepBlock::write(std::byte* out) const {
  for (const Entry& entry : chunks_) {
    std::ranges::transform(
        entry.chunk.decoded.positions, reinterpret_cast<uint32_t*>(out + entry.positions_offset),
        [first = static_cast<uint32_t>(entry.chunk.words.first)](uint32_t at) { return first + at; });
    std::ranges::copy(entry.chunk.decoded.steps, out + entry.steps_offset);
  }
}

std::vector<StepBlock::Run> StepBlock::runs_at(std::byte* block) const {
  std::vector<Run> runs;
  if (listed_words_ > 0)
    runs.push_back({block + listed_steps_offset_, listed_words_, {.ids = reinterpret_cast<const uint32_t*>(block)}});
  for (const Entry& entry : chunks_) {
    if (entry.chunk.is_full())
      runs.push_back({block + entry.steps_offset, entry.chunk.words.count, {.origin = entry.chunk.words.first}});
  }
  return runs;
}

std::vector<ChunkSteps> StepBlock::chunks_at(std::byte* block, std::byte* tile) const {
  std::vector<ChunkSteps> all;
  for (const Entry& entry : chunks_) {
    all.push_back({.values = tile + bytes_of(entry.chunk.words.first, word_),
                   .positions = entry.chunk.is_full()
                                    ? nullptr
                                    : reinterpret_cast<const uint32_t*>(block + entry.positions_offset),
                   .steps = block + entry.steps_offset,
                   .first_position = static_cast<uint32_t>(entry.chunk.words.first),
                   .word_count = static_cast<uint32_t>(entry.chunk.words.count),
                   .step_count = static_cast<uint32_t>(entry.chunk.decoded.steps.size() / size_of(word_)),
                   .base_hash = entry.chunk.base_hash,
                   .result_hash = entry.chunk.result_hash,
                   .digest_factor = entry.chunk.digest_factor,
                   .words = block + entry.steps_offset});
  }
  return all;
}

}  // namespace pt2kit
