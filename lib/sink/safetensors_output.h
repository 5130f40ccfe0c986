#pragma once

#include "formats/io/output_file.h"
#include "formats/support/job.h"
#include "lib/extract/output_tensor.h"

namespace pt2kit {

/// Writes a safetensors file and returns its size.
uint64_t write_safetensors(const OutputFile& file, std::span<const OutputTensor> tensors, Metadata metadata, Job& job);

}  // namespace pt2kit
