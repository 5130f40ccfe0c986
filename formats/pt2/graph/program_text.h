#pragma once

// Turns a program into text for people.

#include "formats/pt2/graph/program.h"
#include "formats/tensor/input_port.h"

namespace pt2kit {

/// Each size as a number or an expression in symbols.
std::vector<std::string> symbolic_shape(const Program& program, size_t value);

/// Each symbol with its range, as "2 <= s0 <= 1024".
std::vector<std::string> symbol_ranges(const Program& program);

/// A port for each tensor that the user gives.
std::vector<InputPort> input_ports(const Program& program);

std::string argument_text(const Program& program, const Argument& argument);

/// A line for each input and node, and a line for what the graph returns. Stack traces are left out.
std::vector<std::string> graph_listing(const Program& program, const Graph& graph);

}  // namespace pt2kit
