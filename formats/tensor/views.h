#pragma once

// Ways to join and cut tensors. Only descriptions change, and no value is read.

#include <span>

#include "formats/tensor/tensor.h"

namespace pt2kit {

/// The tensor with one more axis, of size 1.
Tensor unsqueezed(Tensor tensor, size_t axis);
/// The part of a tensor at a range of one axis.
Tensor narrowed(const Tensor& tensor, size_t axis, Range range);
/// The part of a tensor at one index of an axis, without that axis.
Tensor selected(const Tensor& tensor, size_t axis, int64_t index);
Tensor transposed(const Tensor& tensor, size_t axis, size_t other);

/// Whether two tensors have one dtype, and shapes that differ at most along an axis.
bool can_concatenate(const Tensor& a, const Tensor& b, size_t axis);
/// Joins some tensors along an axis. `can_concatenate` must hold for them.
Tensor concatenated(std::span<const Tensor> parts, size_t axis);

/// Zeros that take no memory.
Tensor zeros(DType dtype, const Shape& shape);

}  // namespace pt2kit
