#include "formats/tensor/layout.h"

#include <algorithm>
#include <numeric>

#include "formats/support/fail.h"
#include "formats/support/limits.h"

namespace pt2kit {
namespace {

// This limit leaves room to multiply a count by any element size and to add two results.
constexpr int64_t kLargestCount = int64_t{1} << 57;

}  // namespace

std::vector<Range> cut(Range range, int64_t stride) {
  std::vector<Range> parts;
  for (int64_t at = range.first; at < range.end(); at += stride)
    parts.push_back({at, std::min(stride, range.end() - at)});
  return parts;
}

std::vector<Range> cut_at_multiples(Range range, int64_t stride) {
  std::vector<Range> parts;
  for (int64_t at = range.first; at < range.end(); at = parts.back().end())
    parts.push_back({at, std::min(stride - at % stride, range.end() - at)});
  return parts;
}

std::vector<Range> joined(std::vector<Range> ranges, int64_t gap) {
  std::ranges::sort(ranges, {}, &Range::first);
  std::vector<Range> result;
  for (const Range range : ranges) {
    if (result.empty() || range.first > result.back().end() + gap) result.push_back(range);
    result.back().count = std::max(result.back().end(), range.end()) - result.back().first;
  }
  return result;
}

Range intersect(Range a, Range b) {
  const int64_t first = std::max(a.first, b.first);
  return {first, std::max<int64_t>(std::min(a.end(), b.end()) - first, 0)};
}

std::vector<Range> intersect(const std::vector<Range>& a, const std::vector<Range>& b) {
  std::vector<Range> common;
  for (auto one = a.begin(), other = b.begin(); one != a.end() && other != b.end();) {
    if (const Range part = intersect(*one, *other); part.count > 0) common.push_back(part);
    ++(one->end() < other->end() ? one : other);
  }
  return common;
}

int64_t count_in(const std::vector<Range>& ranges) {
  int64_t count = 0;
  for (const Range range : ranges) count += range.count;
  return count;
}

int64_t element_count(const Shape& shape) {
  if (shape.size() > limits::kRank) fail_invalid("rank {} is past the limit of {}", shape.size(), limits::kRank);
  int64_t nonzero = 1;
  bool empty = false;
  for (const int64_t size : shape) {
    if (size < 0) fail_invalid("shape {} has a negative size", shape_text(shape));
    empty |= size == 0;
    if (__builtin_mul_overflow(nonzero, std::max<int64_t>(size, 1), &nonzero) || nonzero > kLargestCount) {
      fail_invalid("the size of shape {} overflows", shape_text(shape));
    }
  }
  return empty ? 0 : nonzero;
}

int64_t row_length_of(const Shape& shape) {
  return shape.empty() ? 1 : std::max<int64_t>(element_count({shape.begin() + 1, shape.end()}), 1);
}

std::string shape_text(const Shape& shape) {
  std::string text = "[";
  for (size_t i = 0; i < shape.size(); ++i) text += fmt::format("{}{}", i == 0 ? "" : ", ", shape[i]);
  return text + "]";
}

Layout Layout::row_major(Shape shape) {
  element_count(shape);
  Shape strides(shape.size(), 1);
  for (size_t i = shape.size(); i > 1; --i) strides[i - 2] = strides[i - 1] * std::max<int64_t>(shape[i - 1], 1);
  return {std::move(shape), std::move(strides), 0};
}

int64_t Layout::extent() const {
  if (strides.size() != shape.size()) fail_invalid("shape {} has strides {}", shape_text(shape), shape_text(strides));
  if (offset < 0) fail_invalid("the storage offset {} is negative", offset);
  if (count() == 0) return 0;
  int64_t last = offset;
  for (size_t i = 0; i < shape.size(); ++i) {
    if (strides[i] < 0) fail_invalid("strides {} are negative", shape_text(strides));
    last = checked_add(last, checked_multiply(shape[i] - 1, strides[i]));
  }
  if (last >= kLargestCount)
    fail_invalid("the reach of strides {} at offset {} overflows", shape_text(strides), offset);
  return last + 1;
}

bool Layout::is_row_major() const {
  int64_t expected = 1;
  for (size_t i = shape.size(); i-- > 0; expected *= shape[i]) {
    if (shape[i] > 1 && strides[i] != expected) return count() == 0;
  }
  return true;
}

bool Layout::may_overlap_itself() const {
  if (count() == 0) return false;
  const std::vector<size_t> order = storage_order();
  int64_t reach = 0;
  for (auto axis = order.rbegin(); axis != order.rend(); ++axis) {
    if (shape[*axis] > 1 && strides[*axis] <= reach) return true;
    reach += (shape[*axis] - 1) * strides[*axis];
  }
  return false;
}

std::vector<size_t> Layout::storage_order() const {
  std::vector<size_t> order(shape.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, [&](size_t a, size_t b) { return strides[a] > strides[b]; });
  return order;
}

Layout Layout::permuted(const std::vector<size_t>& order) const {
  return {permute(shape, order), permute(strides, order), offset};
}

bool Layout::same_view(const Layout& other) const {
  if (shape != other.shape || offset != other.offset) return false;
  for (size_t i = 0; i < shape.size(); ++i) {
    if (shape[i] > 1 && strides[i] != other.strides[i]) return false;
  }
  return true;
}

void Layout::check_fits(uint64_t element_bytes, uint64_t storage_bytes) const {
  const uint64_t needed = static_cast<uint64_t>(extent()) * element_bytes;
  if (needed > storage_bytes) {
    fail_invalid("shape {} with strides {} at offset {} needs {} bytes, but its storage has {}", shape_text(shape),
                 shape_text(strides), offset, needed, storage_bytes);
  }
  if (count() > std::max(extent(), limits::kRepeatedElements)) {
    fail_invalid("shape {} with strides {} repeats its elements past the limit of {} in all", shape_text(shape),
                 shape_text(strides), limits::kRepeatedElements);
  }
}

Shape permute(const Shape& values, const std::vector<size_t>& order) {
  Shape out;
  out.reserve(order.size());
  for (const size_t axis : order) out.push_back(values[axis]);
  return out;
}

}  // namespace pt2kit
