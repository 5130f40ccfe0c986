#pragma once

#include "formats/pt2/graph/program.h"
#include "formats/support/fail.h"

namespace pt2kit {

/// Adds a fault if a node that was traced on another type of device is known to have no kernel on `device`.
void check_kernel(const Program& program, const Node& node, const Device& device, Faults& faults);

}  // namespace pt2kit
