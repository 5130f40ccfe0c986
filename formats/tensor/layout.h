#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace pt2kit {

using Shape = std::vector<int64_t>;

/// Consecutive elements of a tensor in row-major order.
struct Range {
  int64_t first = 0;
  int64_t count = 0;

  int64_t end() const { return first + count; }
  bool operator==(const Range&) const = default;
};

/// Tensors are worked on, and hashed in packed deltas, in chunks of this many elements. Stored deltas depend on it.
constexpr int64_t kChunkElements = int64_t{1} << 18;

/// Cuts a range into parts of `stride` elements and a remainder.
std::vector<Range> cut(Range range, int64_t stride);

/// Cuts a range at each multiple of `stride`.
std::vector<Range> cut_at_multiples(Range range, int64_t stride);

/// The same elements as sorted ranges, with those that lie at most `gap` apart made one.
std::vector<Range> joined(std::vector<Range> ranges, int64_t gap = 0);
/// The common part of two ranges; its count is 0 when they have none.
Range intersect(Range a, Range b);

/// The common parts of two lists of sorted ranges.
std::vector<Range> intersect(const std::vector<Range>& a, const std::vector<Range>& b);
int64_t count_in(const std::vector<Range>& ranges);

/// The number of elements. Fails on a negative size, a rank past the limit, or a count whose bytes could overflow.
int64_t element_count(const Shape& shape);
/// The elements in one row along the first dimension; at least 1.
int64_t row_length_of(const Shape& shape);
std::string shape_text(const Shape& shape);

/// Where a tensor's elements lie in a storage, counted in elements.
struct Layout {
  Shape shape;
  Shape strides;
  int64_t offset = 0;

  static Layout row_major(Shape shape);

  int64_t count() const { return element_count(shape); }
  /// One past the last element reached, or 0 for an empty tensor. Fails on a malformed layout.
  int64_t extent() const;
  bool is_row_major() const;
  /// Whether two elements might share an address, as they do under stride 0. An answer of false is certain.
  bool may_overlap_itself() const;
  /// The dimensions from the largest stride to the smallest.
  std::vector<size_t> storage_order() const;
  Layout permuted(const std::vector<size_t>& order) const;
  /// Whether both layouts put every element at the same offset. The stride of a dimension of size 1 does not count.
  bool same_view(const Layout& other) const;
  /// Fails unless every element lies inside a storage of `storage_bytes`, and they repeat within the limit.
  void check_fits(uint64_t element_bytes, uint64_t storage_bytes) const;
};

Shape permute(const Shape& values, const std::vector<size_t>& order);

}  // namespace pt2kit
