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
  /// The weights that this weight is multiplied or divided by, or that an operator takes beside it other than as a
  /// bias.
  std::set<size_t> factors;
  /// An operator that scales the weight by a number in the graph, before the weight meets any input.
  std::string_view scaled_in;
  /// The modules that apply the weight, or something made of it, to an input. Empty for a plain float in its own
  /// module.
  std::set<std::string_view> readers;
};

/// A flow for each weight of a model that has a graph.
std::vector<WeightFlow> trace_weights(const Model& model);

/// Whether a weight has a name that freezing and PT2E give to what they derive from other weights.
inline bool is_frozen(const Weight& weight) { return weight.name.find("_frozen_param") != std::string::npos; }

}  // namespace pt2kit
