#pragma once

#include "lib/forward/forward_inputs.h"
#include "pt2kit/run.h"

namespace pt2kit {

/// Runs the model, alone or in step with another, and fills in the report. Returns its outputs.
/// `reference_load` says how the other is loaded.
std::vector<HostTensor> run_and_judge(const Path& archive, const RunOptions& options, const LoadOptions& reference_load,
                                      const Execution& execution, RunReport& report);

}  // namespace pt2kit
