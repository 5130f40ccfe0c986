#pragma once

#include "formats/tensor/device.h"
#include "formats/tensor/dtype.h"
#include "formats/tensor/layout.h"

namespace pt2kit {

/// The facts that PyTorch records of a tensor apart from its values.
struct TensorMeta {
  DType dtype = DType::uint8;
  Layout layout;
  Device device;
  bool requires_grad = false;
  /// Why the values cannot be read or changed, as "a tensor subclass". The bytes are still carried over.
  std::string opaque = {};
  /// The name of a dtype that pt2kit does not know.
  std::string unknown_dtype = {};

  std::string dtype_name() const { return unknown_dtype.empty() ? std::string(name_of(dtype)) : unknown_dtype; }
};

}  // namespace pt2kit
