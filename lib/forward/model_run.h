#pragma once

#include "lib/forward/forward_inputs.h"
#include "pt2kit/run.h"

namespace pt2kit {

/// Runs the model, alone or beside another, and fills in the report. Returns the model's outputs. `reference_load` says
/// how the other model is loaded.
std::vector<HostTensor> run_and_judge(const Path& archive, const RunOptions& options, const LoadOptions& reference_load,
                                      const Execution& execution, RunReport& report);

}  // namespace pt2kit
