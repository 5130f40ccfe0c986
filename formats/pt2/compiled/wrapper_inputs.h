#pragma once

#include <string>
#include <vector>

#include "formats/tensor/input_port.h"

namespace pt2kit {

/// What the code in `*wrapper.cpp` would check of its inputs, were its checks switched on. `variables` are its names
/// for them. A port is named by its keyword, or else by its position.
std::vector<InputPort> parse_wrapper_inputs(std::string_view source, const std::vector<std::string>& variables);

}  // namespace pt2kit
