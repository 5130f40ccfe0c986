#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "formats/tensor/dtype.h"
#include "formats/tensor/layout.h"

namespace pt2kit {

/// The demands that a model makes of one tensor that it takes.
struct InputPort {
  struct Size {
    std::string text;  // A number or an expression in symbols. The text is empty if the size is free.
    int64_t least = 0;
    int64_t most = INT64_MAX;
  };

  std::string name;
  std::string dtype = {};  // The dtype is empty if nothing is known of the input.
  std::vector<Size> sizes = {};
  /// The strides, written as sizes are, and "" where unknown. Only compiled code demands strides.
  std::vector<std::string> strides = {};
};

struct GivenInput {
  DType dtype;
  Shape shape;
};

/// Fails unless each input fits its port, and sizes that share a symbol agree. Returns the strides that each input must
/// have.
std::vector<Shape> fit_inputs(std::span<const InputPort> ports, std::span<const GivenInput> inputs);

}  // namespace pt2kit
