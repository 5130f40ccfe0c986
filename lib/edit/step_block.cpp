#include "lib/edit/step_block.h"

#include <algorithm>
#include <utility>

#include "formats/support/fail.h"

namespace pt2kit {

StepBlock::StepBlock(DType dtype, int64_t count, std::span<const PackedChunk> records,
                     std::span<const DecodedChunk> chunks)
    : word_(component_of(dtype)) {
  const int64_t components = components_in(dtype);
  for (const Range words : cut({0, count * components}, kChunkElements * components))
    chunks_.push_back({records[chunks_.size()], chunks[chunks_.size()], words});
  const auto place = [&](size_t bytes) { return std::exchange(size_, size_ + bytes); };
  const auto align = [&] { return size_ = round_up<size_t>(size_, kAccessBytes); };
  for (Placed& chunk : chunks_) {
    chunk.positions_offset = place(std::span(chunk.decoded.positions).size_bytes());
    listed_words_ += std::ssize(chunk.decoded.positions);
  }
  listed_steps_offset_ = align();
  for (Placed& chunk : chunks_) {
    if (!chunk.is_full()) chunk.steps_offset = place(chunk.decoded.steps.size());
  }
  align();
  for (Placed& chunk : chunks_) {
    if (chunk.is_full()) chunk.steps_offset = place(chunk.decoded.steps.size());
  }
}

void StepBlock::write(std::byte* out) const {
  for (const Placed& chunk : chunks_) {
    std::ranges::transform(chunk.decoded.positions, reinterpret_cast<uint32_t*>(out + chunk.positions_offset),
                           [first = static_cast<uint32_t>(chunk.words.first)](uint32_t at) { return first + at; });
    std::ranges::copy(chunk.decoded.steps, out + chunk.steps_offset);
  }
}

std::vector<StepBlock::Run> StepBlock::runs_at(std::byte* block) const {
  std::vector<Run> runs;
  if (listed_words_ > 0)
    runs.push_back({block + listed_steps_offset_, listed_words_, {.ids = reinterpret_cast<const uint32_t*>(block)}});
  for (const Placed& chunk : chunks_) {
    if (chunk.is_full()) runs.push_back({block + chunk.steps_offset, chunk.words.count, {.origin = chunk.words.first}});
  }
  return runs;
}

std::vector<ChunkSteps> StepBlock::chunks_at(const std::byte* block, std::byte* tile) const {
  std::vector<ChunkSteps> all;
  for (const Placed& chunk : chunks_) {
    all.push_back(
        {.values = tile + bytes_of(chunk.words.first, word_),
         .positions = chunk.is_full() ? nullptr : reinterpret_cast<const uint32_t*>(block + chunk.positions_offset),
         .steps = block + chunk.steps_offset,
         .first_position = static_cast<uint32_t>(chunk.words.first),
         .word_count = static_cast<uint32_t>(chunk.words.count),
         .step_count = static_cast<uint32_t>(chunk.decoded.steps.size() / size_of(word_)),
         .base_hash = chunk.record.base_hash,
         .result_hash = chunk.record.result_hash});
  }
  return all;
}

}  // namespace pt2kit
