#pragma once

#include "lib/open/operation.h"
#include "pt2kit/benchmark.h"

namespace pt2kit {

/// The files that a benchmark reads again and again, largest first.
struct InputSet {
  std::vector<Path> model;
  std::vector<Path> deltas;
};

/// Opens every input once, so that the operation knows them all.
InputSet open_inputs(Operation& operation, const Path& archive, const BenchmarkOptions& options);

}  // namespace pt2kit
