#pragma once

#include <cstddef>

#include "formats/numeric/element.h"

namespace pt2kit {

/// How far some values moved, as the two sums of a relative L2 change.
struct Distance {
  double squared_change = 0;
  double squared_old = 0;

  /// An old value that is not finite has no size to move from. A new NaN or infinity spoils the sum, and so always
  /// exceeds a limit.
  PT2KIT_HOST_DEVICE void add(uint64_t old_bits, uint64_t new_bits, NumberFormat format) {
    const double before = to_double(old_bits, format);
    const double after = to_double(new_bits, format);
    if (!is_finite(before) && (is_finite(after) || after == before || (is_nan(before) && is_nan(after)))) return;
    const double change = after - before;
    squared_old += is_finite(before) ? before * before : 0;
    squared_change += change * change;
  }

  void merge(const Distance& other) {
    squared_change += other.squared_change;
    squared_old += other.squared_old;
  }
};

/// The distance between two arrays of `count` elements.
Distance distance_between(DType dtype, const std::byte* before, const std::byte* after, size_t count);

}  // namespace pt2kit
