#pragma once

#include "formats/tensor/layout.h"
#include "gpu/kernels/move.h"

namespace pt2kit {

/// Where a tensor's elements lie in a memory space.
struct DeviceView {
  std::byte* base = nullptr;
  DType dtype = DType::uint8;
  Layout layout;  // The layout's offset is part of `base`.

  /// The same bytes, with each complex number as two real ones.
  DeviceView as_real() const;
  /// A move between `packed` and a range of the view's elements.
  Move move(Range range, std::byte* packed = nullptr) const;
};

/// Fails if the layout has more axes than a kernel takes.
StridedView strided_view(const Layout& layout);

}  // namespace pt2kit
