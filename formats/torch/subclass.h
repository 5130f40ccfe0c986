#pragma once

#include "formats/torch/pickled_tensor.h"

namespace pt2kit {

/// One of torchao's tensors of 8 bits, taken apart as torchao does for safetensors.
struct TorchaoTensor {
  std::string description;
  std::vector<std::pair<std::string, PickledTensor>> parts;  // The parts, by attribute, such as "qdata".
};

/// Returns nothing for any other value, and for a tensor that has no data.
std::optional<TorchaoTensor> as_torchao_tensor(const PickleValue& value);

/// A tensor that training has wrapped, and where it lies in the whole.
struct TrainedTensor {
  PickledTensor local;
  /// The next two members are set for one rank's part of a DTensor.
  std::optional<Shape> whole_shape = {};
  Shape origin = {};
};

/// Like `as_tensor`, but looks inside a DTensor, and inside the wrappers in which torchao's float8 training keeps a
/// weight at full precision.
std::optional<TrainedTensor> as_trained_tensor(const PickleValue& value);

/// The name of a part, such as "a._weight_qdata" for the attribute "qdata" of "a.weight".
std::string torchao_part_name(std::string_view name, std::string_view attribute);

}  // namespace pt2kit
