#include "lib/edit/packed_edit.h"

#include <algorithm>

#include "formats/support/fail.h"
#include "lib/edit/draft.h"

namespace pt2kit {

std::span<const PackedChunk> PackedEdit::records_of(Range range) const {
  return std::span(tensor_.chunks)
      .subspan(static_cast<size_t>(range.first / kChunkElements),
               static_cast<size_t>(divide_up(range.count, kChunkElements)));
}

void PackedEdit::fail_decoding(std::string_view cause) const {
  fail_damaged("{} is damaged: {}: {}", delta_->payloads->name(), printable(tensor_.name), cause);
}

DecodedChunk PackedEdit::decode(Range chunk) const {
  const PackedChunk& record = records_of(chunk).front();
  if (record.mode == ChunkMode::unchanged) return {};
  const std::string payload = delta_->payloads->read_string(record.offset, record.size);
  try {
    DecodedChunk decoded = decode_chunk(tensor_.dtype, record.mode, payload, chunk.count);
    if (delta_->is_reversed) reverse_steps(tensor_.dtype, decoded);
    return decoded;
  } catch (const Error& error) {
    fail_decoding(error.what());
  }
}

EditTally PackedEdit::judge(const StepTally& steps) const {
  if (steps.wrong_results > 0) fail_decoding("a chunk does not give the result that it names");
  return {.cast = {.nan = steps.new_nans, .infinite = steps.new_infinities},
          .base_chunks = steps.base_chunks,
          .result_chunks = steps.result_chunks,
          .foreign_chunks = steps.foreign_chunks};
}

void PackedEdit::apply(Range range, std::byte* values, EditTally& tally) const {
  const DType word = component_of(tensor_.dtype);
  StepTally steps;
  for (const Range chunk : cut(range, kChunkElements)) {
    const PackedChunk& record = records_of(chunk).front();
    const DecodedChunk decoded = decode(chunk);
    take_steps(word,
               {.values = values + bytes_of(chunk.first - range.first, tensor_.dtype),
                .positions = decoded.positions.empty() ? nullptr : decoded.positions.data(),
                .steps = decoded.steps.data(),
                .word_count = static_cast<uint32_t>(chunk.count * components_in(tensor_.dtype)),
                .step_count = static_cast<uint32_t>(decoded.steps.size() / size_of(word)),
                .base_hash = record.base_hash,
                .result_hash = record.result_hash},
               steps);
  }
  tally.merge(judge(steps));
}

void PackedEdit::apply_to(Draft& draft, Range range, Outcome& outcome) const {
  std::vector<DecodedChunk> chunks;
  for (const Range chunk : cut(range, kChunkElements)) chunks.push_back(decode(chunk));
  draft.take_steps(records_of(range), chunks, [this, &outcome](const StepTally& steps) { outcome.add(judge(steps)); });
}

bool PackedEdit::same_as(const Edit& other) const {
  const auto* packed = dynamic_cast<const PackedEdit*>(&other);
  return packed != nullptr &&
         std::ranges::equal(tensor_.chunks, packed->tensor_.chunks, [](const PackedChunk& a, const PackedChunk& b) {
           return a.base_hash == b.base_hash && a.result_hash == b.result_hash;
         });
}

}  // namespace pt2kit
