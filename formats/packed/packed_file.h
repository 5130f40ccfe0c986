#pragma once

// A packed delta as a file. man/pt2-formats.5.md is its specification.

#include "formats/io/output_file.h"
#include "formats/packed/carried_files.h"
#include "formats/packed/packed_delta.h"

namespace pt2kit {

bool is_packed_delta(const TensorSet& set);
/// Reads the tables of either version. The payloads are read as they are decoded.
/// `may_repeat_names` is for a delta of a channel, where a rank lists a tensor once for each of its slices.
PackedDelta read_packed_delta(const TensorSet& set, bool may_repeat_names = false);

/// Streams payloads to a file, in the order of the tensors and their chunks.
class PackedWriter {
 public:
  PackedWriter(const OutputFile& file, std::map<std::string, std::string> metadata,
               std::vector<FileSection> sections = {});

  /// Returns where the payload lies among the others.
  Payload add_payload(const CodedChunk& coded);
  /// Writes the tables of `delta`, the files and the header, and returns the size of the file.
  uint64_t finish(const PackedDelta& delta);

 private:
  std::string header(uint64_t payload_bytes, uint64_t table_bytes, uint64_t manifest_bytes) const;
  void flush();

  const OutputFile& file_;
  std::map<std::string, std::string> metadata_;
  std::vector<FileSection> sections_;
  uint64_t header_bytes_ = 0;
  uint64_t written_bytes_ = 0;  // The bytes of the payloads so far.
  std::string pending_;
};

/// If a delta has thousands of unchanged tensors, gives them hashes in groups instead of a hash for each chunk.
void group_unchanged_tensors(PackedDelta& delta);

}  // namespace pt2kit
