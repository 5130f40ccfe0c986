#pragma once

#include "formats/pt2/archive.h"
#include "lib/open/delta_file.h"
#include "pt2kit/inspect.h"

namespace pt2kit {

// The report of `inspect`. Weights are read only for statistics.
InspectReport list_archive(const Archive& archive, const InspectOptions& options, Job& job);
InspectReport list_delta(const DeltaFile& delta, const InspectOptions& options, Job& job);

}  // namespace pt2kit
