#pragma once

#include "formats/io/output_file.h"
#include "lib/edit/storage_plan.h"

namespace pt2kit {

/// Some bytes of an output: a storage with its edits, or bytes that are copied.
struct Part {
  std::shared_ptr<const StoragePlan> plan;
  uint32_t crc = 0;  // `write_runs` sets the CRC, unless the run's CRC is known.
};

Part part_of(Bytes base, std::vector<ViewEdit> edits = {});

/// Parts that follow one another from `offset` in a file.
struct PartRun {
  std::vector<Part> parts;
  uint64_t offset = 0;
  /// The CRC is known beforehand if the bytes are unchanged. The kernel then copies them, and any damage stays
  /// detectable.
  std::optional<uint32_t> crc = {};

  uint64_t size() const;
};

enum class Checksums : uint8_t { none, crc32 };

/// Produces and writes every run, in one pass on all threads.
void write_runs(std::vector<PartRun>& runs, const OutputFile& file, Checksums checksums, Job& job);

/// Produces only what the edits change, and keeps none of it.
void rehearse_runs(std::vector<PartRun>& runs, Job& job);

}  // namespace pt2kit
