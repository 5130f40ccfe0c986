#pragma once

#include "formats/pt2/archive.h"
#include "formats/pt2/sample_inputs.h"
#include "formats/tensor/input_port.h"
#include "lib/fill/placement.h"

namespace pt2kit {

/// A model's sample inputs as the archive holds them, or nothing if it saved none.
std::optional<SampleInputs> saved_inputs(const Archive& archive, const Model& model);

/// Fails if an argument that is no tensor differs from the saved one, which the graph has built in.
void check_same_constants(const SampleInputs& saved, const SampleInputs& given, const std::string& file);

struct PreparedInputs {
  std::optional<SampleInputs> inputs;
  bool are_stand_ins = false;
};

/// The sample inputs, or the inputs in `replacement` if it is given, on the devices that the graph now expects. An
/// input with no data becomes zeros.
PreparedInputs prepare_inputs(const Archive& archive, const Model& model, const Placement& placement,
                              const GraphRewrite& graph, const Bytes& replacement);

/// The tensors of a safetensors file in order. They are named "0", "1" and so on, or as the ports are.
std::vector<Tensor> read_numbered_tensors(const Bytes& file, std::span<const InputPort> ports = {});

}  // namespace pt2kit
