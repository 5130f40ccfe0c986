#pragma once

// Times what the machine does without pt2kit's work. Each function adds one sample, and returns the name of its
// ceiling.

#include "formats/io/file.h"
#include "gpu/memory_space.h"
#include "pt2kit/benchmark.h"

namespace pt2kit {

/// All threads read up to `bytes` of the files into fresh memory.
std::string time_read(const std::vector<Path>& files, uint64_t bytes, bool cold, const Job& job,
                      std::vector<Phase>& ceilings);
/// Copies within a space, with memcpy on all threads or with the GPU's copy engine.
std::string time_copy(MemorySpace& space, bool is_host, uint64_t bytes, const Job& job, std::vector<Phase>& ceilings);
/// Copies from pinned memory that is already filled.
std::string time_upload(MemorySpace& space, uint64_t bytes, const Job& job, std::vector<Phase>& ceilings);

}  // namespace pt2kit
