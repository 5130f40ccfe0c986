#pragma once

#include <string>
#include <vector>

#include "formats/tensor/tensor_meta.h"

namespace pt2kit {

struct WrapperConstant {
  std::string name;  // The weight's original name.
  std::string type;  // "Parameter", "Buffer", "TensorConstant" and so on.
  TensorMeta meta;
  uint64_t data_bytes = 0;  // The size includes any padding.
  bool folded = false;      // Computed from the others at load, and stored nowhere.
};

/// The tables that AOTInductor writes into the constructor in `*wrapper.cpp`.
struct WrapperSource {
  std::vector<WrapperConstant> constants;
  std::vector<std::string> inputs;
  std::vector<std::string> outputs;
};

WrapperSource parse_wrapper_source(std::string_view text);

}  // namespace pt2kit
