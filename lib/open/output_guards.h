#pragma once

// Refuses an output that would destroy what it is made from.

#include "formats/pt2/archive.h"

namespace pt2kit {

/// False if either is empty.
bool is_same_file(const Path& a, const Path& b);

/// Fails if `output` is one of `inputs`, unless that is also `replaceable`.
void spare_inputs(const Path& output, const std::vector<Path>& inputs, const Path& replaceable = {});

/// The file that `externalize --to` wrote may hold the only values of the archive's placeholders.
void spare_placeholder_values(const Path& output, const Archive& archive);

}  // namespace pt2kit
