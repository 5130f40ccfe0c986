#pragma once

#include <memory>
#include "formats/checkpoint/checkpoint.h"
#include "formats/checkpoint/tensor_set.h"
#include "formats/io/json.h"

namespace pt2kit {

// slime's deltas: a sharded checkpoint in which each tensor is a zstd frame of its old bytes xor its new.

/// Records in `set` that it is one of slime's deltas, if the metadata of its index says so. Fails on any other
/// encoding.
void detect_xor_delta(const Json& index_metadata, TensorSet& set);
inline bool is_xor_delta(const TensorSet& set) { return set.metadata.contains(kXorKey); }

/// Inflates one tensor's frame, a block at a time.
class XorStream {
 public:
  explicit XorStream(Tensor frame);
  ~XorStream();

  /// Xors the next bytes into `values`. False if the frame ends before them.
  bool apply(ByteSpan values);
  bool is_at_end();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

/// A checksum of the kind that a delta names.
class XorChecksum {
 public:
  explicit XorChecksum(const TensorSet& delta);
  ~XorChecksum();

  void add(ConstByteSpan bytes);
  std::string text() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace pt2kit
