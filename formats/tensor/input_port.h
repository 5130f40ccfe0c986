#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "formats/tensor/dtype.h"
#include "formats/tensor/layout.h"

namespace pt2kit {

/// What a model demands of one tensor that it takes.
struct InputPort {
  struct Size {
    std::string text;  // A number or an expression in symbols. Empty if it is free.
    int64_t least = 0;
    int64_t most = INT64_MAX;
  };

  std::string name;
  std::string dtype = {};  // Empty if nothing is known of the input.
  std::vector<Size> sizes = {};
  /// As sizes are written, and "" where unknown. Only compiled code demands any.
  std::vector<std::string> strides = {};
};

struct GivenInput {
  DType dtype;
  Shape shape;
};

/// Fails unless each input fits its port, and sizes that share a symbol agree. Returns the strides that each must have.
std::vector<Shape> fit_inputs(std::span<const InputPort> ports, std::span<const GivenInput> inputs);

}  // namespace pt2kit
