#pragma once

#include "lib/plan/plan.h"
#include "lib/sink/part_writer.h"

namespace pt2kit {

/// Four bytes of a nested zip that repeat the CRC of one of its storages.
struct NestedCrc {
  size_t part = 0;
  uint64_t offset = 0;  // The offset in the entry.
  std::string old_bytes;
};

/// The new content of a zip entry.
struct EntryContent {
  PartRun run;
  std::vector<NestedCrc> nested_crcs = {};
};

/// An entry in which some of the target's storages are edited, and all between them is copied.
EntryContent edited_entry(const Bytes& entry, const Target& target, std::vector<size_t> storages,
                          const StorageEdits& edits);

/// Overwrites the nested CRCs, and mends the run's own CRC. Call it once `run` is written with the fields' old bytes.
void mend_nested_crcs(const std::vector<NestedCrc>& fields, PartRun& run, const OutputFile& file);

}  // namespace pt2kit
