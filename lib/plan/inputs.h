#pragma once

#include "formats/pt2/archive.h"
#include "formats/pt2/sample_inputs.h"
#include "lib/plan/placement.h"

namespace pt2kit {

/// A model's sample inputs as the archive holds them, or nothing if it saved none.
std::optional<SampleInputs> saved_inputs(const Archive& archive, const Model& model);

struct PreparedInputs {
  std::optional<SampleInputs> inputs;
  bool are_stand_ins = false;
};

/// The sample inputs, or those of `replacement` if there is one, on the devices that the graph now expects. Those with
/// no data become zeros.
PreparedInputs prepare_inputs(const Archive& archive, const Model& model, const Placement& placement,
                              const GraphRewrite& graph, const Bytes& replacement);

/// The tensors "0", "1" and so on of a safetensors file.
std::vector<Tensor> read_numbered_tensors(const Bytes& file);

/// Fails unless a tensor has the dtype and the fixed sizes that a graph input demands.
void check_input(const Program& program, size_t value, DType dtype, const Shape& shape);

}  // namespace pt2kit
