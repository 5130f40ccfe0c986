#include "gpu/device_view.h"

#include "formats/support/fail.h"

namespace pt2kit {

DeviceView DeviceView::as_real() const {
  if (!is_complex(dtype)) return *this;
  DeviceView real{.base = base, .dtype = component_of(dtype), .layout = layout};
  for (int64_t& stride : real.layout.strides) stride *= 2;
  real.layout.shape.push_back(2);
  real.layout.strides.push_back(1);
  return real;
}

Move DeviceView::move(Range range, std::byte* packed) const {
  const DeviceView words = as_real();
  return {.packed = packed,
          .count = static_cast<uint32_t>(range.count * components_in(dtype)),
          .word_bytes = static_cast<uint32_t>(size_of(words.dtype)),
          .base = base,
          .positions = {.origin = range.first * components_in(dtype)},
          .view = strided_view(words.layout)};
}

StridedView strided_view(const Layout& layout) {
  StridedView view;
  if (layout.is_row_major()) return view;
  for (size_t axis = 0; axis < layout.shape.size(); ++axis) {
    if (layout.shape[axis] == 1) continue;
    if (view.axes == 0 || view.strides[view.axes - 1] != layout.shape[axis] * layout.strides[axis]) {
      if (view.axes == StridedView::kMostAxes)
        fail_invalid("a strided tensor has more than the limit of {} axes", StridedView::kMostAxes);
      view.sizes[view.axes++] = 1;
    }
    view.sizes[view.axes - 1] *= layout.shape[axis];
    view.strides[view.axes - 1] = layout.strides[axis];
  }
  return view;
}

}  // namespace pt2kit
