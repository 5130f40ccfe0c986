#include "formats/packed/packed_chain.h"

#include <algorithm>
#include "formats/support/fail.h"

namespace pt2kit {

void PackedChain::add(const PackedDelta& delta) {
  const uint64_t start = delta.payloads->origin().second;
  for (const PackedTensor& tensor : delta.tensors) {
    add_tensor(tensor.name, tensor, start);
    for (const std::string& name : tensor.tied) add_tensor(name, tensor, start);
  }
}

void PackedChain::add_tensor(const std::string& name, const PackedTensor& tensor, uint64_t start) {
  const auto [found, is_new] = index_.emplace(name, joined_.tensors.size());
  if (is_new) {
    PackedTensor& added = joined_.tensors.emplace_back(PackedTensor{name, tensor.dtype, tensor.shape});
    added.is_tied_name = name != tensor.name;
    for (const PackedChunk& chunk : tensor.chunks) added.chunks.push_back({chunk.base_hash, chunk.base_hash});
  }
  PackedTensor& joined = joined_.tensors[found->second];
  if (joined.dtype != tensor.dtype || joined.shape != tensor.shape ||
      !std::ranges::equal(joined.chunks, tensor.chunks, {}, &PackedChunk::result_hash, &PackedChunk::base_hash))
    fail_damaged("it was not made from the {} of the version before it", printable(name));
  const std::vector<Range> ranges = cut({0, element_count(tensor.shape)}, kChunkElements);
  for (size_t i = 0; i < ranges.size(); ++i) {
    PackedChunk& sum = joined.chunks[i];
    const PackedChunk& next = tensor.chunks[i];
    if (next.result_hash == sum.base_hash) {
      sum = {sum.base_hash, sum.base_hash};
    } else if (sum.mode == ChunkMode::unchanged) {
      sum = next;
      sum.offset += start;
    } else if (next.mode != ChunkMode::unchanged) {
      sum.result_hash = next.result_hash;
      sum.changed = static_cast<uint32_t>(
          std::min(int64_t{sum.changed} + next.changed, ranges[i].count * components_in(tensor.dtype)));
      sum.later.push_back({next.mode, next.size, start + next.offset});
    }
  }
}

PackedDelta PackedChain::finish() { return std::move(joined_); }

}  // namespace pt2kit
