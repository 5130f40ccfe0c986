#pragma once

#include "pt2kit/benchmark.h"

namespace pt2 {

void print_benchmark(const pt2kit::BenchmarkReport& report, bool markdown);

}  // namespace pt2
