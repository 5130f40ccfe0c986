#include "formats/tensor/box.h"

#include <algorithm>
#include <cstring>
#include <ranges>

namespace pt2kit {

Box::Box(const Shape& whole, const Shape& origin, const Shape& shape) : axes_{{1, 0, 1}}, count_(element_count(shape)) {
  for (size_t i = 0; i < whole.size(); ++i) {
    Axis& last = axes_.back();
    if (shape[i] == whole[i] || last.size == 1) {
      last = {last.whole * whole[i], last.origin * whole[i] + origin[i], last.size * shape[i]};
    } else {
      axes_.push_back({whole[i], origin[i], shape[i]});
    }
  }
}

Range Box::positions_of(Range indices) const {
  if (indices.count == 0) return {};
  const int64_t first = position_of(indices.first);
  return {first, position_of(indices.end() - 1) + 1 - first};
}

int64_t Box::position_of(int64_t index) const {
  int64_t position = 0;
  int64_t stride = 1;
  for (const Axis& axis : std::views::reverse(axes_)) {
    position += (axis.origin + index % axis.size) * stride;
    index /= axis.size;
    stride *= axis.whole;
  }
  return position;
}

int64_t Box::count_before(int64_t position) const {
  if (count_ == 0) return 0;
  int64_t stride = 1;
  for (const Axis& axis : axes_) stride *= axis.whole;
  int64_t own_stride = count_;
  int64_t before = 0;
  for (const Axis& axis : axes_) {
    stride /= axis.whole;
    own_stride /= axis.size;
    const int64_t along = position / stride - axis.origin;
    before += std::clamp<int64_t>(along, 0, axis.size) * own_stride;
    if (along < 0 || along >= axis.size) break;
    position %= stride;
  }
  return before;
}

Range Box::indices_in(Range positions) const {
  const int64_t first = count_before(positions.first);
  return {first, count_before(positions.end()) - first};
}

std::vector<Range> Box::runs_in(Range positions) const {
  const Range indices = indices_in(positions);
  const int64_t length = axes_.back().size;
  std::vector<Range> runs;
  for (int64_t index = indices.first; index < indices.end(); index += runs.back().count)
    runs.push_back({position_of(index), std::min(length - index % length, indices.end() - index)});
  return runs;
}

void Box::gather(Range positions, uint64_t element_bytes, const std::byte* values, std::byte* own) const {
  for (const Range run : runs_in(positions)) {
    const uint64_t size = static_cast<uint64_t>(run.count) * element_bytes;
    std::memcpy(own, values + static_cast<uint64_t>(run.first - positions.first) * element_bytes, size);
    own += size;
  }
}

void Box::scatter(Range positions, uint64_t element_bytes, const std::byte* own, std::byte* values) const {
  for (const Range run : runs_in(positions)) {
    const uint64_t size = static_cast<uint64_t>(run.count) * element_bytes;
    std::memcpy(values + static_cast<uint64_t>(run.first - positions.first) * element_bytes, own, size);
    own += size;
  }
}

}  // namespace pt2kit
