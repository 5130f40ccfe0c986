#pragma once

// A rank of a sharded trainer knows the whole shape of a tensor, and holds only some regions of it.

#include <optional>
#include "formats/tensor/box.h"
#include "formats/tensor/tensor.h"

namespace pt2kit {

/// A rectangular part of a tensor, along the tensor's own dimensions.
struct Region {
  Shape origin;
  Shape shape;

  static Region all_of(const Shape& whole) { return {Shape(whole.size()), whole}; }
  int64_t count() const { return element_count(shape); }
  bool lies_inside(const Shape& whole) const;
  Box box_in(const Shape& whole) const { return {whole, origin, shape}; }
  std::string text() const { return shape_text(shape) + " at " + shape_text(origin); }
  auto operator<=>(const Region&) const = default;
};

/// The regions of a tensor that none of `regions` covers. Returns nothing if two of those overlap, or if one reaches
/// outside the tensor.
std::optional<std::vector<Region>> uncovered_regions(const Shape& whole, const std::vector<Region>& regions);

/// Stands for the values of a tensor that other ranks hold. Every read is refused.
Bytes bytes_held_elsewhere(std::string name, uint64_t size);

/// The regions of a tensor whose values can be read. If that is all of the tensor, it is one region.
std::vector<Region> held_regions(const Tensor& tensor);
/// Whether other ranks hold some or all of a tensor.
bool is_partial(const Tensor& tensor);

}  // namespace pt2kit
