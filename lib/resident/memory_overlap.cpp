#include "lib/resident/memory_overlap.h"

#include <algorithm>
#include <numeric>

namespace pt2kit {
namespace {

uintptr_t begin_of(const DeviceView& view) { return reinterpret_cast<uintptr_t>(view.base); }
uintptr_t end_of(const DeviceView& view) { return begin_of(view) + bytes_of(view.layout.extent(), view.dtype); }

/// One bit for each unit of some memory.
class Occupancy {
 public:
  Occupancy(uintptr_t begin, uintptr_t end, uint64_t unit_bytes)
      : begin_(begin), unit_bytes_(unit_bytes), bits_((end - begin) / unit_bytes / 64 + 1) {}

  /// Claims the memory of a view. Returns false if some of it was claimed already.
  bool claim(const DeviceView& view) {
    const DeviceView words = view.as_real();
    const StridedView strided = strided_view(words.layout.permuted(words.layout.storage_order()));
    const uint64_t units = size_of(words.dtype) / unit_bytes_;
    const int64_t count = words.layout.count();
    const int64_t inner = strided.axes == 0 ? count : strided.sizes[strided.axes - 1];
    const int64_t stride = strided.axes == 0 ? 1 : strided.strides[strided.axes - 1];
    const int64_t run = stride == 1 ? inner : 1;
    for (int64_t row = 0; row < count; row += inner) {
      const uint64_t first =
          (begin_of(view) - begin_) / unit_bytes_ + static_cast<uint64_t>(strided.offset_of(row)) * units;
      for (int64_t at = 0; at < inner; at += run) {
        if (!claim_units(first + static_cast<uint64_t>(at * stride) * units, static_cast<uint64_t>(run) * units))
          return false;
      }
    }
    return true;
  }

 private:
  bool claim_units(uint64_t first, uint64_t count) {
    while (count > 0) {
      const uint64_t taken = std::min(count, 64 - first % 64);
      const uint64_t mask = ~uint64_t{0} >> (64 - taken) << (first % 64);
      if ((bits_[first / 64] & mask) != 0) return false;
      bits_[first / 64] |= mask;
      first += taken;
      count -= taken;
    }
    return true;
  }

  uintptr_t begin_;
  uint64_t unit_bytes_;
  std::vector<uint64_t> bits_;
};

/// `group` lists views whose spans of memory meet, by their first byte. `end` is the last of their ends.
std::optional<std::pair<size_t, size_t>> overlap_in(std::span<const DeviceView> views, std::span<const size_t> group,
                                                    uintptr_t end) {
  if (group.size() == 1 && !views[group[0]].layout.may_overlap_itself()) return std::nullopt;
  uint64_t unit_bytes = UINT64_MAX;
  for (const size_t index : group)
    unit_bytes = std::min<uint64_t>(unit_bytes, size_of(component_of(views[index].dtype)));
  const Occupancy empty(begin_of(views[group[0]]), end, unit_bytes);
  Occupancy all = empty;
  const auto later = std::ranges::find_if(group, [&](size_t index) { return !all.claim(views[index]); });
  if (later == group.end()) return std::nullopt;

  Occupancy own = empty;
  if (!own.claim(views[*later])) return std::pair(*later, *later);
  return std::pair(*std::find_if(group.begin(), later, [&](size_t index) { return !own.claim(views[index]); }), *later);
}

}  // namespace

std::optional<std::pair<size_t, size_t>> find_overlap(std::span<const DeviceView> views) {
  std::vector<size_t> order(views.size());
  std::iota(order.begin(), order.end(), 0);
  std::erase_if(order, [&](size_t index) { return views[index].layout.count() == 0; });
  std::ranges::stable_sort(order, {}, [&](size_t index) { return begin_of(views[index]); });
  for (auto first = order.begin(); first != order.end();) {
    uintptr_t end = end_of(views[*first]);
    auto next = first + 1;
    for (; next != order.end() && begin_of(views[*next]) < end; ++next) end = std::max(end, end_of(views[*next]));
    if (const auto overlap = overlap_in(views, {first, next}, end)) return overlap;
    first = next;
  }
  return std::nullopt;
}

}  // namespace pt2kit
