#pragma once

#include "formats/tensor/layout.h"
#include "gpu/kernels/block.h"

namespace pt2kit {

/// Where a tensor's elements lie in a memory space.
struct DeviceView {
  std::byte* base = nullptr;
  int64_t base_position = 0;  // The row-major position of the element at `base`. Not 0 only for a row-major shard.
  DType dtype = DType::uint8;
  Layout layout;  // Its offset is part of `base`.

  /// The same bytes, with each complex number as two real ones.
  DeviceView as_real() const;
};

/// Fails if the layout has more axes than a kernel takes.
StridedView strided_view(const Layout& layout);

}  // namespace pt2kit
