#pragma once

#include <algorithm>

#include "formats/support/machine.h"
#include "formats/support/stopwatch.h"
#include "pt2kit/benchmark.h"

namespace pt2kit {

/// The phase of that name, which is added if it is new.
inline Phase& phase_named(std::vector<Phase>& phases, const std::string& name) {
  const auto known = std::ranges::find(phases, name, &Phase::name);
  return known != phases.end() ? *known : phases.emplace_back(Phase{name, {}});
}

/// Adds one sample of `work`, which must have finished on every device when it returns.
template <typename Work>
Phase& time_phase(std::vector<Phase>& phases, const std::string& name, const Work& work) {
  reset_peak_memory();
  const Stopwatch watch;
  work();
  const double seconds = watch.seconds();
  Phase& phase = phase_named(phases, name);
  phase.seconds.push_back(seconds);
  phase.peak_memory_bytes = std::max(phase.peak_memory_bytes, peak_memory_bytes());
  return phase;
}

}  // namespace pt2kit
