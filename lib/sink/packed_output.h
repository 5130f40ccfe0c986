#pragma once

#include "lib/plan/output_tensor.h"
#include "lib/plan/packing.h"
#include "lib/plan/plan.h"

namespace pt2kit {

/// Writes a packed delta, fills in the chunks and tallies of `packing`, and returns the file's size.
uint64_t write_packed(const OutputFile& file, Packing& packing, Metadata metadata, Job& job);
/// Writes the packed delta that takes the weights that a plan changes back to what they are, and to their `notes`.
void write_undo(Operation& operation, Plan& plan, const Notes& notes, const Path& path);

}  // namespace pt2kit
