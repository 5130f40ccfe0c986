#pragma once

#include "gpu/kernels/difference.h"
#include "gpu/stream.h"

namespace pt2kit {

/// Decodes what a `DifferenceKernel` wrote for one chunk.
ComparedChunk read_difference(DType word, const DifferenceKernel::Result& result, const std::byte* code);

}  // namespace pt2kit
