#pragma once

#include "lib/open/delta_file.h"
#include "pt2kit/inspect.h"

namespace pt2kit {

/// The word for the file as a whole: "checkpoint", "delta", "packed delta" or "lora".
std::string kind_of(const DeltaFile& delta);

DeltaInfo explain_delta(const DeltaFile& delta);
DeltaInfo explain_packed(const PackedDelta& packed);

}  // namespace pt2kit
