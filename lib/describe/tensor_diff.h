#pragma once

#include "formats/support/job.h"
#include "lib/match/tensor_pairs.h"
#include "pt2kit/diff.h"

namespace pt2kit {

/// Adds the pairs that differ to the report, and counts the others.
void compare_tensors(const std::vector<TensorPair>& pairs, const DiffOptions& options, Job& job, DiffReport& report);

}  // namespace pt2kit
