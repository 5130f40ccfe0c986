#pragma once

#include "formats/io/output_file.h"
#include "lib/plan/storage_plan.h"

namespace pt2kit {

/// A run of bytes in an output.
struct Part {
  /// Null for the four bytes of a nested zip that repeat the CRC of part `crc_of`.
  std::shared_ptr<const StoragePlan> plan;
  size_t crc_of = 0;

  uint64_t size() const { return plan ? plan->size() : sizeof(uint32_t); }
};

Part part_of(Bytes base, std::vector<ViewEdit> edits = {});

/// Parts that follow one another from `offset` in a file.
struct PartRun {
  std::vector<Part> parts;
  uint64_t offset = 0;
  /// Known beforehand if the bytes are unchanged. The kernel then copies them, and any damage stays detectable.
  std::optional<uint32_t> crc = {};

  uint64_t size() const;
};

/// Produces and writes every run on all threads, in one pass, and fills in the CRCs if `with_crcs`. With no file it
/// only runs the edits.
void write_runs(std::vector<PartRun>& runs, const OutputFile* file, bool with_crcs, Job& job);

}  // namespace pt2kit
