#include "formats/tensor/partial.h"

#include <algorithm>
#include <utility>

#include "formats/support/fail.h"

namespace pt2kit {
namespace {

class ElsewhereBytes final : public ByteSource {
 public:
  using ByteSource::ByteSource;

 private:
  void read_within(uint64_t /*offset*/, ByteSpan /*out*/) const override {
    refuse("{}: values that another rank holds are needed", name());
  }
};

bool is_held_elsewhere(const Piece& piece) { return dynamic_cast<const ElsewhereBytes*>(piece.bytes.get()) != nullptr; }

/// Adds to `rest` what is left of `from` without `taken`, and returns the number of elements that were taken.
int64_t subtract_region(Region from, const Region& taken, std::vector<Region>& rest) {
  std::vector<Range> shared;
  for (size_t axis = 0; axis < from.shape.size(); ++axis) {
    shared.push_back(intersect({from.origin[axis], from.shape[axis]}, {taken.origin[axis], taken.shape[axis]}));
    if (shared.back().count > 0) continue;
    rest.push_back(std::move(from));
    return 0;
  }
  for (size_t axis = 0; axis < shared.size(); ++axis) {
    const Range all{from.origin[axis], from.shape[axis]};
    const Range before{all.first, shared[axis].first - all.first};
    const Range after{shared[axis].end(), all.end() - shared[axis].end()};
    const auto narrow_to = [&](Range range) {
      from.origin[axis] = range.first;
      from.shape[axis] = range.count;
    };
    for (const Range side : {before, after}) {
      narrow_to(side);
      if (side.count > 0) rest.push_back(from);
    }
    narrow_to(shared[axis]);
  }
  return from.count();
}

}  // namespace

bool Region::lies_inside(const Shape& whole) const {
  bool fits = origin.size() == whole.size() && shape.size() == whole.size();
  for (size_t axis = 0; fits && axis < whole.size(); ++axis)
    fits = origin[axis] >= 0 && origin[axis] <= whole[axis] - shape[axis];
  return fits;
}

std::optional<std::vector<Region>> uncovered_regions(const Shape& whole, const std::vector<Region>& regions) {
  std::vector<Region> rest;
  if (element_count(whole) > 0) rest.push_back(Region::all_of(whole));
  for (const Region& region : regions) {
    if (region.count() == 0) continue;
    if (!region.lies_inside(whole)) return std::nullopt;
    int64_t taken = 0;
    for (Region& from : std::exchange(rest, {})) taken += subtract_region(std::move(from), region, rest);
    if (taken != region.count()) return std::nullopt;
  }
  return rest;
}

Bytes bytes_held_elsewhere(std::string name, uint64_t size) {
  return std::make_shared<ElsewhereBytes>(std::move(name), size);
}

bool is_partial(const Tensor& tensor) { return std::ranges::any_of(tensor.pieces, is_held_elsewhere); }

std::vector<Region> held_regions(const Tensor& tensor) {
  std::vector<Region> regions;
  if (tensor.count() == 0) return regions;
  if (!is_partial(tensor)) return {Region::all_of(tensor.shape)};
  for (const Piece& piece : tensor.pieces) {
    if (!is_held_elsewhere(piece) && piece.layout.count() > 0) regions.push_back({piece.origin, piece.layout.shape});
  }
  return regions;
}

}  // namespace pt2kit
