#pragma once

#include "formats/checkpoint/checkpoint.h"
#include "formats/packed/chunk_codec.h"

namespace pt2kit {

/// Where the coded steps of one chunk lie among a delta's payloads.
struct Payload {
  ChunkMode mode = ChunkMode::unchanged;
  uint32_t size = 0;
  uint64_t offset = 0;
  std::optional<uint32_t> hash = {};  // Version 1 of the format has no hash of a payload.
  bool is_reversed = false;           // Whether the steps are taken backwards.

  static uint32_t hash_for(std::string_view bytes) { return static_cast<uint32_t>(hash_of(as_bytes(bytes))); }
  bool operator==(const Payload&) const = default;
};

struct PackedChunk {
  int64_t index = 0;     // The chunk's number in its tensor.
  uint32_t changed = 0;  // The number of words that change.
  /// An unchanged chunk has no payload. A chunk of a chain has one for each delta that changes it.
  std::vector<Payload> payloads = {};
  uint64_t base_hash = 0;
  uint64_t result_hash = 0;
  uint64_t checksum_change = 0;
};

/// How a delta shows that one tensor is its base.
enum class BaseCheck : uint8_t {
  hashes,   // Every chunk is listed with the hashes of its base and its result. The check reads the whole tensor.
  changes,  // The chunks that change are listed with their checksum changes. The check reads the changed words.
  group,    // The tensor does not change, and shares one hash with some others. No chunk is listed.
  none,     // A chain joins deltas that check the tensor in different ways.
};

struct PackedTensor {
  std::string name;
  DType dtype = DType::uint8;
  Shape shape;
  BaseCheck check = BaseCheck::hashes;
  std::vector<PackedChunk> chunks = {};  // The chunks are sorted by index.
  /// Other names that change in the same way. The archive that takes the delta need not share their storage.
  std::vector<std::string> tied = {};
  bool is_tied_name = false;  // A chain gives each of those other names a tensor of its own.

  /// Whether the delta vouches for all of the tensor, and not only for the words that change.
  bool is_checked_whole() const { return check == BaseCheck::hashes || check == BaseCheck::group; }
  int64_t chunk_count() const;
  Range range_of(int64_t chunk_index) const;
  /// The listed chunks that reach into a range of elements.
  std::span<const PackedChunk> chunks_in(Range range) const;
  uint64_t changed_words() const;
  /// A text that is equal for two tensors that take the same steps from the same base.
  std::string signature() const;
};

/// Unchanged tensors that share one hash, so that each costs the delta next to nothing.
struct HashGroup {
  std::vector<size_t> tensors;  // Indices of the delta's tensors.
  uint64_t hash = 0;

  /// A tensor's digest is the sum of its chunks' hashes, each times this factor.
  static uint64_t digest_factor(int64_t chunk_index) { return 2 * static_cast<uint64_t>(chunk_index) + 1; }
  static uint64_t hash_for(const std::vector<uint64_t>& digests) { return hash_of(std::as_bytes(std::span(digests))); }
};

struct PackedDelta {
  Bytes payloads;
  std::vector<PackedTensor> tensors;
  std::vector<HashGroup> groups = {};

  DecodedChunk decode(const PackedTensor& tensor, const PackedChunk& chunk) const;
  [[noreturn]] void fail_decoding(const PackedTensor& tensor, std::string_view cause) const;
  /// Makes the delta lead from its result to its base.
  void reverse();
  uint64_t changed_words() const;

  /// One hash that names all of the base, or with `&PackedChunk::result_hash` all of the result. Empty if the delta
  /// checks only the words that change.
  std::string fingerprint(uint64_t PackedChunk::* hash) const;
};

}  // namespace pt2kit
