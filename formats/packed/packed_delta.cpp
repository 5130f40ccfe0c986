#include "formats/packed/packed_delta.h"

#include <algorithm>

#include "formats/packed/step_sum.h"
#include "formats/support/fail.h"

namespace pt2kit {

int64_t PackedTensor::chunk_count() const { return divide_up(element_count(shape), kChunkElements); }

Range PackedTensor::range_of(int64_t chunk_index) const {
  return intersect({chunk_index * kChunkElements, kChunkElements}, {0, element_count(shape)});
}

std::span<const PackedChunk> PackedTensor::chunks_in(Range range) const {
  return {std::ranges::lower_bound(chunks, range.first / kChunkElements, {}, &PackedChunk::index),
          std::ranges::lower_bound(chunks, divide_up(range.end(), kChunkElements), {}, &PackedChunk::index)};
}

uint64_t PackedTensor::changed_words() const {
  uint64_t changed = 0;
  for (const PackedChunk& chunk : chunks) changed += chunk.changed;
  return changed;
}

std::string PackedTensor::signature() const {
  std::string facts(1, static_cast<char>(check));
  for (const PackedChunk& chunk : chunks) {
    append(facts,
           std::array{static_cast<uint64_t>(chunk.index), chunk.base_hash, chunk.result_hash, chunk.checksum_change});
  }
  return facts;
}

void PackedDelta::fail_decoding(const PackedTensor& tensor, std::string_view cause) const {
  fail_damaged("{} is damaged: {}: {}", payloads->name(), printable(tensor.name), cause);
}

DecodedChunk PackedDelta::decode(const PackedTensor& tensor, const PackedChunk& chunk) const {
  if (chunk.payloads.empty()) return {};
  const int64_t count = tensor.range_of(chunk.index).count;
  const auto decode_one = [&](const Payload& payload) {
    const std::string bytes = payloads->read_string(payload.offset, payload.size);
    if (payload.hash && payload.hash != Payload::hash_for(bytes))
      fail_decoding(tensor, "a chunk does not match its hash");
    try {
      DecodedChunk steps = decode_chunk(tensor.dtype, payload.mode, bytes, count);
      if (payload.is_reversed) reverse_steps(tensor.dtype, steps);
      return steps;
    } catch (const Error& error) {
      fail_decoding(tensor, error.what());
    }
  };
  DecodedChunk decoded = decode_one(chunk.payloads[0]);
  if (chunk.payloads.size() > 1) {
    StepSum sum(tensor.dtype, count);
    sum.add(decoded);
    for (const Payload& later : std::span(chunk.payloads).subspan(1)) sum.add(decode_one(later));
    decoded = sum.total();
  }
  return decoded;
}

void PackedDelta::reverse() {
  for (PackedTensor& tensor : tensors) {
    for (PackedChunk& chunk : tensor.chunks) {
      std::swap(chunk.base_hash, chunk.result_hash);
      chunk.checksum_change = -chunk.checksum_change;
      for (Payload& payload : chunk.payloads) payload.is_reversed = !payload.is_reversed;
    }
  }
}

uint64_t PackedDelta::changed_words() const {
  uint64_t changed = 0;
  for (const PackedTensor& tensor : tensors) changed += tensor.changed_words();
  return changed;
}

std::string PackedDelta::fingerprint(uint64_t PackedChunk::* hash) const {
  if (!std::ranges::all_of(tensors, &PackedTensor::is_checked_whole)) return {};
  std::string all;
  for (const PackedTensor& tensor : tensors) {
    for (const PackedChunk& chunk : tensor.chunks) append(all, chunk.*hash);
  }
  for (const HashGroup& group : groups) append(all, group.hash);
  return fmt::format("{:016x}", hash_of(as_bytes(all)));
}

}  // namespace pt2kit
