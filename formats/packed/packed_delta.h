#pragma once

#include "formats/checkpoint/checkpoint.h"
#include "formats/io/output_file.h"
#include "formats/packed/chunk_codec.h"
#include "formats/packed/steps.h"
#include "formats/tensor/tensor.h"

namespace pt2kit {

/// The steps that one more delta of a chain takes in a chunk.
struct LaterSteps {
  ChunkMode mode = ChunkMode::unchanged;
  uint32_t size = 0;
  uint64_t offset = 0;
};

struct PackedChunk {
  uint64_t base_hash = 0;
  uint64_t result_hash = 0;
  uint32_t changed = 0;
  uint32_t size = 0;  // Of its payload.
  ChunkMode mode = ChunkMode::unchanged;
  uint64_t offset = 0;                 // Not stored: payloads follow one another.
  std::vector<LaterSteps> later = {};  // Not stored.
};

struct PackedTensor {
  std::string name;
  DType dtype = DType::uint8;
  Shape shape;
  std::vector<PackedChunk> chunks = {};
  /// Other names that change in the same way. The archive that takes the delta need not share their storage.
  std::vector<std::string> tied = {};
  bool is_tied_name = false;  // In a chain, which gives each of those a tensor.
};

struct PackedDelta {
  Bytes payloads;
  std::vector<PackedTensor> tensors;
  bool is_reversed = false;  // Its steps are then taken backwards.

  /// The steps of the chunk that holds `chunk` of one of its tensors.
  DecodedChunk decode(const PackedTensor& tensor, Range chunk) const;
  /// Takes the steps of each chunk in `range` whose values have the hash of the base.
  StepTally apply(const PackedTensor& tensor, Range range, std::byte* values) const;
  [[noreturn]] void fail_decoding(const PackedTensor& tensor, std::string_view cause) const;

  /// Makes it lead from its result to its base.
  void reverse();

  /// One hash that names all of the base, or with `&PackedChunk::result_hash` all of the result.
  std::string fingerprint(uint64_t PackedChunk::* hash) const;
};

bool is_packed_delta(const TensorSet& set);
PackedDelta read_packed_delta(const TensorSet& set);

/// Streams payloads to a file, in the order of the tensors and their chunks.
class PackedWriter {
 public:
  PackedWriter(const OutputFile& file, std::map<std::string, std::string> metadata);

  void add_payload(std::string_view payload);
  /// Writes the tables and the header, and returns the size of the file.
  uint64_t finish(const std::vector<PackedTensor>& tensors);

 private:
  std::string header(int64_t payload_bytes, int64_t chunks, int64_t manifest_bytes) const;

  const OutputFile& file_;
  std::map<std::string, std::string> metadata_;
  uint64_t header_bytes_ = 0;
  uint64_t payload_bytes_ = 0;
};

}  // namespace pt2kit
