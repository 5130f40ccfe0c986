#pragma once

#include <optional>
#include <span>

#include "gpu/device_view.h"

namespace pt2kit {

/// The indices of two views that share a byte, or the same index twice for a view that has two elements at one address.
/// Views may interleave freely, as the columns of one buffer do. No memory is read.
std::optional<std::pair<size_t, size_t>> find_overlap(std::span<const DeviceView> views);

}  // namespace pt2kit
