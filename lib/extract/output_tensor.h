#pragma once

#include <map>
#include "formats/tensor/tensor.h"
#include "lib/checks/value_rules.h"
#include "lib/edit/edit.h"

namespace pt2kit {

/// A tensor to write, cast to `dtype`.
struct OutputTensor {
  std::string name;
  Tensor values;
  DType dtype = DType::uint8;
  std::unique_ptr<Outcome> outcome = std::make_unique<Outcome>();
  std::string source_name = {};
  Infinities allowed = Infinities::negative;

  uint64_t byte_count() const { return bytes_of(values.count(), dtype); }
};

using Metadata = std::map<std::string, std::string>;

/// Takes out the tensors that are aliases of earlier ones, and returns {dropped name: kept name}, as safetensors
/// records ties.
Metadata drop_tied(std::vector<OutputTensor>& tensors);

}  // namespace pt2kit
