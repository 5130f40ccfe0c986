#pragma once

#include "lib/plan/packing.h"

namespace pt2kit {

/// Writes a packed delta, fills in the chunks and tallies of `packing`, and returns the file's size.
uint64_t write_packed(const OutputFile& file, Packing& packing, const MakeDeltaOptions& options, Job& job);

}  // namespace pt2kit
