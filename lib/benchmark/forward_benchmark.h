#pragma once

#include "formats/io/file.h"
#include "lib/forward/forward_inputs.h"
#include "pt2kit/benchmark.h"

namespace pt2kit {

/// Fails early, before any timing, if the options cannot work.
void check_forward_options(const BenchmarkOptions& options);

/// Adds the forward and swap phases, and `report.forward`. Returns the outputs of the first run.
std::vector<HostTensor> benchmark_forward(const Path& archive, const BenchmarkOptions& options,
                                          const Execution& execution, BenchmarkReport& report);

}  // namespace pt2kit
