#include "lib/benchmark/samples.h"

#include <algorithm>
#include <cmath>

namespace pt2kit {

double quantile(std::vector<double> samples, double share) {
  if (samples.empty()) return 0;
  std::ranges::sort(samples);
  const double position = share * static_cast<double>(samples.size() - 1);
  const auto below = static_cast<size_t>(position);
  return std::lerp(samples[below], samples[std::min(below + 1, samples.size() - 1)], position - std::floor(position));
}

double Phase::median() const { return quantile(seconds, 0.5); }

double chance_of_ranking(const std::vector<double>& baseline, const std::vector<double>& current) {
  std::vector<double> sorted = baseline;
  std::ranges::sort(sorted);
  double wins = 0;
  for (const double sample : current) {
    const auto equal = std::ranges::equal_range(sorted, sample);
    wins += static_cast<double>(equal.begin() - sorted.begin()) + static_cast<double>(equal.size()) / 2;
  }
  const auto pairs = static_cast<double>(baseline.size() * current.size());
  const double deviation = std::sqrt(pairs * static_cast<double>(baseline.size() + current.size() + 1) / 12);
  // This is the normal approximation, with a correction for continuity. Three samples a side are the fewest that can
  // separate.
  return std::erfc((wins - pairs / 2 - 0.5) / deviation / std::sqrt(2.0)) / 2;
}

Verdict judge_samples(const std::vector<double>& baseline, const std::vector<double>& current,
                      double max_regression_percent) {
  constexpr double kSignificance = 0.05;
  if (quantile(current, 0.5) <= quantile(baseline, 0.5) * (1 + max_regression_percent / 100)) return Verdict::pass;
  return chance_of_ranking(baseline, current) <= kSignificance ? Verdict::regression : Verdict::inconclusive;
}

}  // namespace pt2kit
