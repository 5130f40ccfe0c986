#pragma once

#include <string>
#include <vector>

#include "formats/io/bytes.h"
#include "formats/tensor/dtype.h"
#include "formats/tensor/layout.h"

namespace pt2kit {

/// A box of a tensor and the bytes that hold it.
struct Piece {
  Bytes bytes;
  Layout layout;
  Shape origin;  // The origin of the box in the whole tensor.
};

/// A tensor says where its values are, and holds none. The pieces cover the shape exactly once.
struct Tensor {
  DType dtype = DType::uint8;
  Shape shape;
  std::vector<Piece> pieces;

  /// A tensor that views some bytes. Fails unless the layout fits the bytes.
  static Tensor view(DType dtype, Bytes bytes, Layout layout);

  int64_t count() const { return element_count(shape); }
  uint64_t byte_count() const { return static_cast<uint64_t>(count()) * size_of(dtype); }
  bool is_row_major() const { return pieces.size() == 1 && pieces[0].layout.is_row_major(); }
  /// Whether both are the very same elements of the very same bytes, as tied weights are.
  bool is_alias_of(const Tensor& other) const;
  /// A key that only aliases share, so that a map can find them. The key is empty if the tensor has no pieces.
  std::string alias_key() const;
  /// Whether two tensors have the same dtype, shape and bits. It reads as far as the first difference.
  bool has_values_of(const Tensor& other) const;
  /// The tensor's dtype, shape and first few values, so that a map can find the tensors that may equal it.
  std::string opening() const;
  Tensor permuted(const std::vector<size_t>& order) const;

  /// The part that has `extent` elements from `origin` on, along each dimension.
  Tensor box(const Shape& origin, const Shape& extent) const;
  /// Some rows along the first dimension.
  Tensor rows(Range range) const;

  /// Reads a range of elements in row-major order, whatever the layout.
  void read(Range range, std::byte* out) const;
  std::string read_string(Range range) const;
  /// The address of the first element, if the tensor is row-major and lies in the host's memory. Otherwise null.
  const std::byte* memory() const;
  /// The bytes that hold all of the tensor, if they lie in a GPU's memory. Otherwise null.
  const DeviceBytes* device_bytes() const { return pieces.size() == 1 ? pieces[0].bytes->on_device() : nullptr; }
};

/// The mirror of `Tensor::read`. It rewrites the gaps between elements too, so one thread at a time may call it.
void write_elements(WritableBytes& storage, const Layout& layout, uint64_t element_bytes, Range range,
                    const std::byte* values);

}  // namespace pt2kit
