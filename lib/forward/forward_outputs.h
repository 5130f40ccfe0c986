#pragma once

#include "formats/io/output_file.h"
#include "lib/forward/forward_inputs.h"
#include "pt2kit/benchmark.h"

namespace pt2kit {

/// Adds a failure for each output that differs from the output that the options expect.
void compare_with_expected(const std::vector<HostTensor>& outputs, const ForwardOptions& options,
                           std::vector<std::string>& failures);

void save_outputs(const std::vector<HostTensor>& outputs, const OutputFile& file, Job& job);

}  // namespace pt2kit
