#pragma once

#include "pt2kit/benchmark.h"

namespace pt2kit {

const char* verdict_text(Verdict verdict);
/// In bytes a second.
double rate_of(const Phase& phase);
/// The median distance from the median, as a share of it.
double spread_of(const Phase& phase);
std::optional<double> share_of_ceiling(const BenchmarkReport& report, const Phase& phase);

}  // namespace pt2kit
