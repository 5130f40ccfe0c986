#pragma once

#include "formats/tensor/layout.h"

namespace pt2kit {

/// A rectangular part of a tensor. A *position* counts the tensor's elements in row-major order, and an *index* counts
/// the box's own elements in the same order.
class Box {
 public:
  /// The box must lie inside `whole`.
  Box(const Shape& whole, const Shape& origin, const Shape& shape);
  /// Some consecutive positions of a tensor of `count` elements.
  Box(int64_t count, Range range) : Box({count}, {range.first}, {range.count}) {}

  int64_t count() const { return count_; }
  /// Whether the box's positions follow one another, as those of whole rows do.
  bool is_contiguous() const { return axes_.size() == 1; }
  /// The positions from the box's first element to its last.
  Range span() const { return positions_of({0, count_}); }
  /// The positions from the first of some indices to the last.
  Range positions_of(Range indices) const;
  int64_t position_of(int64_t index) const;
  /// The indices of the box's elements among some positions.
  Range indices_in(Range positions) const;
  /// The box's positions among some positions, as sorted runs.
  std::vector<Range> runs_in(Range positions) const;

  /// Copies the box's elements out of `values`, which hold `positions` of the tensor.
  void gather(Range positions, uint64_t element_bytes, const std::byte* values, std::byte* own) const;
  /// The reverse of `gather`. The other elements of `values` stay as they are.
  void scatter(Range positions, uint64_t element_bytes, const std::byte* own, std::byte* values) const;

 private:
  struct Axis {
    int64_t whole, origin, size;
  };

  int64_t count_before(int64_t position) const;

  std::vector<Axis> axes_;  // An axis that the box covers whole is merged into the axis before it.
  int64_t count_;
};

}  // namespace pt2kit
