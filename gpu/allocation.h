#pragma once

#include <cstddef>
#include <memory>

namespace pt2kit {

/// Memory that is freed with its last reference, aligned to `kAllocationAlignment`.
using Allocation = std::shared_ptr<std::byte>;

constexpr size_t kAllocationAlignment = 256;  // cuBLAS wants this alignment, and no CPU wants more.

}  // namespace pt2kit
