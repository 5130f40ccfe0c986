#pragma once

#include <string>
#include <vector>

#include "formats/tensor/input_port.h"

namespace pt2kit {

/// The inputs as the checks in `*wrapper.cpp` describe them. `variables` are that code's names for the inputs. A port
/// is named by its keyword, or else by its position.
std::vector<InputPort> parse_wrapper_inputs(std::string_view source, const std::vector<std::string>& variables);

}  // namespace pt2kit
