#pragma once

#include "formats/io/output_file.h"
#include "formats/support/job.h"
#include "lib/pack/packing.h"

namespace pt2kit {

struct WrittenDelta {
  PackedDelta tables;  // The `payloads` of these tables are null.
  uint64_t bytes = 0;
};

/// Compares the two sides of each tensor, and writes the difference as a packed delta.
WrittenDelta write_packed(const OutputFile& file, Packing packing, std::map<std::string, std::string> metadata,
                          Job& job);

}  // namespace pt2kit
