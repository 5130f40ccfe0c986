#pragma once

// A file of a snapshot whose tensors lie in the parts that several ranks wrote. man/pt2-formats.5.md is its
// specification.

#include "formats/io/json.h"
#include "formats/tensor/partial.h"

namespace pt2kit {

/// A tensor of an assembled file. Its last dimension counts bytes, and so does the last dimension of each slice.
struct AssembledTensor {
  struct Slice {
    size_t part = 0;
    uint64_t offset = 0;  // The slice lies row-major in its part, from this byte on.
    Region region;
  };

  Shape shape;
  std::vector<Slice> slices = {};

  /// Makes a tensor from a shape and slices that count elements.
  static AssembledTensor in_bytes(uint64_t element_bytes, Shape shape, std::vector<Slice> slices);
  /// Fails unless the slices cover the tensor exactly once, and lie in parts of these sizes.
  static AssembledTensor read(const Json& json, const std::vector<uint64_t>& part_sizes);
  Json json() const;
  uint64_t size() const { return static_cast<uint64_t>(element_count(shape)); }
};

/// The file that begins with `header` and goes on with the tensors. A part that they do not use may be null.
Bytes assembled_bytes(Bytes header, const std::vector<AssembledTensor>& tensors, const std::vector<Bytes>& parts);

}  // namespace pt2kit
