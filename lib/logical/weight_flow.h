#pragma once

#include <cstdint>
#include <set>
#include <string_view>
#include <vector>
#include "formats/target/target.h"

namespace pt2kit {

/// Which axis of a matrix the graph gives its outputs.
enum class Orientation : uint8_t { unknown, outputs_by_inputs, inputs_by_outputs, both };

/// What a graph does with one weight. Other weights are given by their indices in the model.
struct WeightFlow {
  bool is_read = false;
  bool is_written = false;
  Orientation orientation = Orientation::unknown;
  /// The weights that it is multiplied or divided by, or that an operator takes beside it other than as a bias.
  std::set<size_t> factors;
  /// An operator that scales it by a number in the graph, before it meets any input.
  std::string_view scaled_in;
  /// The modules that apply it, or what is made of it, to an input. Empty for a plain float in its own module.
  std::set<std::string_view> readers;
};

/// One for each weight of a model that has a graph.
std::vector<WeightFlow> trace_weights(const Model& model);

/// Whether its name is one that freezing and PT2E give to what they derive from other weights.
inline bool is_frozen(const Weight& weight) { return weight.name.find("_frozen_param") != std::string::npos; }

}  // namespace pt2kit
