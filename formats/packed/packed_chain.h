#pragma once

#include <unordered_map>
#include "formats/packed/packed_delta.h"

namespace pt2kit {

/// Joins deltas that follow one another into one, so that each chunk is read and checked once however many there are.
/// A step is a distance and a checksum change is a sum, so deltas that change different words may come in any order.
class PackedChain {
 public:
  /// The payloads of each delta must be a slice of `spool`.
  explicit PackedChain(Bytes spool) : joined_{std::move(spool), {}} {}

  /// Fails if the hashes show that the delta's base is not the result so far.
  void add(const PackedDelta& delta);
  /// The result lists every name of a tie as a tensor of its own.
  PackedDelta finish();

 private:
  void add_tensor(const std::string& name, const PackedTensor& tensor, uint64_t start);

  PackedDelta joined_;
  std::unordered_map<std::string, size_t> index_;
};

}  // namespace pt2kit
