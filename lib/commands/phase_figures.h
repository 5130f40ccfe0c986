#pragma once

#include "pt2kit/benchmark.h"

namespace pt2kit {

const char* verdict_text(Verdict verdict);
/// A phase's rate in bytes a second.
double rate_of(const Phase& phase);
/// The median distance of the samples from their median, as a share of that median.
double spread_of(const Phase& phase);
std::optional<double> share_of_ceiling(const BenchmarkReport& report, const Phase& phase);

}  // namespace pt2kit
