#pragma once

#include "lib/extract/extraction.h"

namespace pt2kit {

/// The file that an output means, which may be a folder.
Path checkpoint_path(const Path& output, const Shard& shard);

/// Writes one safetensors file or, given a largest size, numbered files beside it and their index.
void write_checkpoint(Operation& operation, const Path& path, uint64_t max_shard_bytes, Extraction& extraction);

}  // namespace pt2kit
