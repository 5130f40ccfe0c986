#pragma once

// Arithmetic on samples, with no knowledge of clocks.

#include "pt2kit/benchmark.h"

namespace pt2kit {

/// Interpolates between the nearest two samples. `share` is from 0 to 1.
double quantile(std::vector<double> samples, double share);

/// The chance that samples of one distribution would rank `current` at least this far above `baseline`: the one-sided
/// Mann-Whitney test.
double chance_of_ranking(const std::vector<double>& baseline, const std::vector<double>& current);

/// A regression needs a median past the threshold and samples that separate. A median past the threshold alone is
/// inconclusive.
Verdict judge_samples(const std::vector<double>& baseline, const std::vector<double>& current,
                      double max_regression_percent);

}  // namespace pt2kit
