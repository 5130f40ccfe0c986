#include "formats/packed/packed_chain.h"

#include <algorithm>
#include "formats/support/fail.h"

namespace pt2kit {
namespace {

/// Makes `sum` lead on to the result of `next`, a record of the same chunk.
void append_chunk(const PackedTensor& tensor, PackedChunk& sum, const PackedChunk& next) {
  const int64_t words = tensor.range_of(sum.index).count * components_in(tensor.dtype);
  sum.changed = static_cast<uint32_t>(std::min(int64_t{sum.changed} + next.changed, words));
  sum.payloads.insert(sum.payloads.end(), next.payloads.begin(), next.payloads.end());
  if (tensor.check == BaseCheck::hashes) sum.result_hash = next.result_hash;
  sum.checksum_change += next.checksum_change;
  const bool is_back_at_base = tensor.check == BaseCheck::hashes
                                   ? sum.result_hash == sum.base_hash
                                   : tensor.check == BaseCheck::changes && sum.checksum_change == 0;
  if (!is_back_at_base) return;
  sum.changed = 0;
  sum.payloads.clear();
}

void append_tensor(PackedTensor& joined, PackedTensor next) {
  const bool has_hashes = joined.check == BaseCheck::hashes && next.check == BaseCheck::hashes;
  if (joined.dtype != next.dtype || joined.shape != next.shape ||
      (has_hashes &&
       !std::ranges::equal(joined.chunks, next.chunks, {}, &PackedChunk::result_hash, &PackedChunk::base_hash)))
    fail_damaged("it was not made from the {} of the version before it", printable(joined.name));
  if (joined.check != next.check) joined.check = BaseCheck::none;

  std::vector<PackedChunk> merged;
  auto earlier = joined.chunks.begin();
  for (PackedChunk& chunk : next.chunks) {
    while (earlier != joined.chunks.end() && earlier->index <= chunk.index) merged.push_back(std::move(*earlier++));
    if (!merged.empty() && merged.back().index == chunk.index) {
      append_chunk(joined, merged.back(), chunk);
    } else {
      merged.push_back(std::move(chunk));
    }
  }
  std::move(earlier, joined.chunks.end(), std::back_inserter(merged));
  if (!has_hashes) std::erase_if(merged, [](const PackedChunk& chunk) { return chunk.payloads.empty(); });
  joined.chunks = std::move(merged);
}

}  // namespace

void PackedChain::add(const PackedDelta& delta) {
  const uint64_t start = delta.payloads->origin().second;
  for (const PackedTensor& tensor : delta.tensors) {
    if (tensor.check == BaseCheck::group) continue;
    add_tensor(tensor.name, tensor, start);
    for (const std::string& name : tensor.tied) add_tensor(name, tensor, start);
  }
}

void PackedChain::add_tensor(const std::string& name, const PackedTensor& tensor, uint64_t start) {
  PackedTensor next{.name = name,
                    .dtype = tensor.dtype,
                    .shape = tensor.shape,
                    .check = tensor.check,
                    .chunks = tensor.chunks,
                    .is_tied_name = name != tensor.name};
  for (PackedChunk& chunk : next.chunks) {
    for (Payload& payload : chunk.payloads) payload.offset += start;
  }
  const auto [found, is_new] = index_.emplace(name, joined_.tensors.size());
  if (is_new) {
    joined_.tensors.push_back(std::move(next));
  } else {
    append_tensor(joined_.tensors[found->second], std::move(next));
  }
}

PackedDelta PackedChain::finish() { return std::move(joined_); }

}  // namespace pt2kit
