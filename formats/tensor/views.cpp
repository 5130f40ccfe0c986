#include "formats/tensor/views.h"

#include <numeric>

#include "formats/support/fail.h"

namespace pt2kit {

Tensor unsqueezed(Tensor tensor, size_t axis) {
  const auto insert = [&](Shape& values, int64_t value) {
    values.insert(values.begin() + static_cast<ptrdiff_t>(axis), value);
  };
  insert(tensor.shape, 1);
  for (Piece& piece : tensor.pieces) {
    insert(piece.layout.shape, 1);
    insert(piece.layout.strides, 1);
    insert(piece.origin, 0);
  }
  return tensor;
}

Tensor narrowed(const Tensor& tensor, size_t axis, Range range) {
  Shape origin(tensor.shape.size());
  Shape extent = tensor.shape;
  origin.at(axis) = range.first;
  extent[axis] = range.count;
  return tensor.box(origin, extent);
}

Tensor selected(const Tensor& tensor, size_t axis, int64_t index) {
  Tensor part = narrowed(tensor, axis, {index, 1});
  const auto erase = [&](Shape& values) { values.erase(values.begin() + static_cast<ptrdiff_t>(axis)); };
  erase(part.shape);
  for (Piece& piece : part.pieces) {
    erase(piece.layout.shape);
    erase(piece.layout.strides);
    erase(piece.origin);
  }
  return part;
}

Tensor transposed(const Tensor& tensor, size_t axis, size_t other) {
  std::vector<size_t> order(tensor.shape.size());
  std::iota(order.begin(), order.end(), 0);
  std::swap(order.at(axis), order.at(other));
  return tensor.permuted(order);
}

bool can_concatenate(const Tensor& a, const Tensor& b, size_t axis) {
  if (a.dtype != b.dtype || a.shape.size() != b.shape.size() || axis >= a.shape.size()) return false;
  Shape shape = b.shape;
  shape[axis] = a.shape[axis];
  return shape == a.shape;
}

Tensor concatenated(std::span<const Tensor> parts, size_t axis) {
  Tensor whole{parts[0].dtype, parts[0].shape, {}};
  whole.shape.at(axis) = 0;
  for (const Tensor& part : parts) {
    for (const Piece& piece : part.pieces) whole.pieces.emplace_back(piece).origin[axis] += whole.shape[axis];
    whole.shape[axis] = checked_add(whole.shape[axis], part.shape[axis]);
  }
  whole.count();  // This fails if the count overflows.
  return whole;
}

Tensor zeros(DType dtype, const Shape& shape) {
  return Tensor::view(dtype, memory_bytes("zeros", std::string(size_of(dtype), '\0')), {shape, Shape(shape.size())});
}

}  // namespace pt2kit
