#pragma once

#include "lib/benchmark/input_set.h"

namespace pt2kit {

/// Times opening, loading, deltas and statistics, each beside what the machine can do at best.
BenchmarkReport benchmark_weights(const Path& archive, const InputSet& inputs, const BenchmarkOptions& options,
                                  const Execution& execution);

}  // namespace pt2kit
