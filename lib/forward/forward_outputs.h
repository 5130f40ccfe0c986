#pragma once

#include "formats/io/output_file.h"
#include "lib/forward/forward_inputs.h"
#include "pt2kit/benchmark.h"

namespace pt2kit {

/// Says which outputs hold NaNs, or differ from those that the options expect.
std::vector<std::string> judge_outputs(const std::vector<HostTensor>& outputs, const ForwardOptions& options);

void save_outputs(const std::vector<HostTensor>& outputs, const OutputFile& file, Job& job);

}  // namespace pt2kit
