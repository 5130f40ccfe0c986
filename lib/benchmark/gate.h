#pragma once

#include "formats/io/file.h"
#include "pt2kit/benchmark.h"

namespace pt2kit {

/// The figures that the gate needs from an earlier run.
struct Baseline {
  std::string hardware;
  std::string workload;
  std::vector<Phase> phases;
};

Baseline read_baseline(const Path& path);
GateReport compare_runs(const Baseline& baseline, const BenchmarkReport& current, const GateOptions& options,
                        std::vector<std::string>& warnings);

}  // namespace pt2kit
