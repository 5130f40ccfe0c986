#include "lib/commands/phase_figures.h"

#include <algorithm>
#include <array>
#include <cmath>

namespace pt2kit {

const char* verdict_text(Verdict verdict) {
  return std::array{"pass", "inconclusive", "regression"}[static_cast<size_t>(verdict)];
}

double rate_of(const Phase& phase) { return static_cast<double>(phase.bytes) / phase.median(); }

double spread_of(const Phase& phase) {
  Phase distances = phase;
  const double median = phase.median();
  for (double& seconds : distances.seconds) seconds = std::abs(seconds - median);
  return distances.median() / median;
}

std::optional<double> share_of_ceiling(const BenchmarkReport& report, const Phase& phase) {
  const auto ceiling = std::ranges::find(report.ceilings, phase.ceiling, &Phase::name);
  return ceiling == report.ceilings.end() || phase.bytes == 0 ? std::nullopt
                                                              : std::optional(rate_of(phase) / rate_of(*ceiling));
}

}  // namespace pt2kit
