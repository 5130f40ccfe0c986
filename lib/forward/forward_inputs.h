#pragma once

#include "formats/numeric/cast.h"
#include "formats/pt2/archive.h"
#include "formats/tensor/input_port.h"

namespace pt2kit {

/// A row-major tensor in host memory.
struct HostTensor {
  DType dtype = DType::uint8;
  Shape shape;
  std::string data;

  Tensor tensor() const { return Tensor::view(dtype, memory_bytes("a tensor", data), Layout::row_major(shape)); }
  NonFinite non_finite() const {
    return count_non_finite(dtype, as_bytes(data).data(), static_cast<size_t>(element_count(shape)));
  }
};

struct ForwardInputs {
  std::vector<InputPort> ports;
  std::vector<HostTensor> tensors;  // There is a tensor for each port.
  bool are_stand_ins = false;
};

/// The model's sample inputs, or the inputs in `replacement`, flattened. A `batch_size` tiles them along a dynamic
/// first dimension.
ForwardInputs read_forward_inputs(const Archive& archive, const Model& model, const Path& replacement,
                                  unsigned batch_size);

/// The inputs of another model, in the order that this model takes them.
ForwardInputs borrow_inputs(const Archive& archive, const Model& model, const ForwardInputs& others);

/// Gives each floating tensor the dtype of its port, if that is floating too.
void cast_floats_to_ports(ForwardInputs& inputs);

}  // namespace pt2kit
