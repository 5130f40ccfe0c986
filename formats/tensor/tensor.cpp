#include "formats/tensor/tensor.h"

#include <algorithm>
#include <array>
#include <functional>

#include "formats/io/buffer.h"
#include "formats/support/fail.h"
#include "formats/tensor/device_bytes.h"

namespace pt2kit {
namespace {

struct RangeBox {
  Shape origin;
  Shape shape;
  int64_t position = 0;  // The position of the box's first element in the range that it was cut from.
};

/// Cuts a row-major range into boxes: at most two for each dimension.
std::vector<RangeBox> boxes_of(const Shape& shape, const Shape& strides, Range range) {
  std::vector<RangeBox> boxes;
  for (int64_t at = range.first; at < range.end();) {
    RangeBox box{Shape(shape.size()), shape, at - range.first};
    int64_t taken = 1;
    bool found = false;
    for (size_t axis = 0; axis < shape.size() && !found; ++axis) {
      box.origin[axis] = at / strides[axis] % shape[axis];
      found = at % strides[axis] == 0 && range.end() - at >= strides[axis];
      box.shape[axis] = found ? std::min((range.end() - at) / strides[axis], shape[axis] - box.origin[axis]) : 1;
      taken = box.shape[axis] * strides[axis];
    }
    boxes.push_back(std::move(box));
    at += taken;
  }
  return boxes;
}

/// A transfer between stored bytes and memory, in elements.
struct Transfer {
  struct Axis {
    int64_t size, stored_stride, memory_stride;
  };
  std::vector<Axis> axes;  // The axes run from the largest stored stride to the smallest.
  int64_t stored = 0;
  int64_t memory = 0;

  int64_t stored_span() const {
    int64_t span = 1;
    for (const Axis& axis : axes) span += (axis.size - 1) * axis.stored_stride;
    return span;
  }
  bool is_plain() const {
    return axes.empty() || (axes.size() == 1 && axes[0].stored_stride == 1 && axes[0].memory_stride == 1);
  }
};

std::optional<Transfer> transfer_of(const RangeBox& box, const Shape& memory_strides, const Layout& layout,
                                    const Shape& origin) {
  Transfer transfer{{}, layout.offset, box.position};
  for (const size_t axis : layout.storage_order()) {
    const Range shared = intersect({box.origin[axis], box.shape[axis]}, {origin[axis], layout.shape[axis]});
    if (shared.count == 0) return std::nullopt;
    transfer.stored += (shared.first - origin[axis]) * layout.strides[axis];
    transfer.memory += (shared.first - box.origin[axis]) * memory_strides[axis];
    if (shared.count == 1) continue;
    Transfer::Axis next{shared.count, layout.strides[axis], memory_strides[axis]};
    if (!transfer.axes.empty() && transfer.axes.back().stored_stride == next.size * next.stored_stride &&
        transfer.axes.back().memory_stride == next.size * next.memory_stride) {
      next.size *= transfer.axes.back().size;
      transfer.axes.pop_back();
    }
    transfer.axes.push_back(next);
  }
  return transfer;
}

/// Splits a transfer until each part is one read that is small and not mostly gaps.
void for_each_span(Transfer& transfer, int64_t element_bytes, const std::function<void(const Transfer&)>& visit) {
  constexpr int64_t kLargestSpanBytes = 256 << 10;
  constexpr int64_t kBytesWorthOneCall = 4096;
  const int64_t span = transfer.stored_span();
  if (transfer.is_plain()) return visit(transfer);
  Transfer::Axis& outer = transfer.axes.front();
  const int64_t inner_span = span - (outer.size - 1) * outer.stored_stride;
  const bool sparse = (outer.stored_stride - inner_span) * element_bytes > kBytesWorthOneCall;
  if (!sparse && span * element_bytes <= kLargestSpanBytes) return visit(transfer);

  const Transfer::Axis whole = outer;
  const int64_t fitting =
      (kLargestSpanBytes / element_bytes - inner_span) / std::max<int64_t>(whole.stored_stride, 1) + 1;
  const int64_t stride = sparse ? 1 : std::clamp<int64_t>(fitting, 1, whole.size - 1);
  Transfer part;
  for (int64_t index = 0; index < whole.size; index += stride) {
    part = transfer;
    part.stored += index * whole.stored_stride;
    part.memory += index * whole.memory_stride;
    part.axes.front().size = std::min(stride, whole.size - index);
    if (part.axes.front().size == 1) part.axes.erase(part.axes.begin());
    for_each_span(part, element_bytes, visit);
  }
}

template <size_t kBytes, bool kToMemory>
void copy_axes(std::span<const Transfer::Axis> axes, std::byte* stored, std::byte* memory) {
  const Transfer::Axis axis = axes.front();
  for (int64_t i = 0; i < axis.size; ++i) {
    std::byte* stored_at = stored + i * axis.stored_stride * static_cast<int64_t>(kBytes);
    std::byte* memory_at = memory + i * axis.memory_stride * static_cast<int64_t>(kBytes);
    if (axes.size() > 1) {
      copy_axes<kBytes, kToMemory>(axes.subspan(1), stored_at, memory_at);
    } else {
      std::memcpy(kToMemory ? memory_at : stored_at, kToMemory ? stored_at : memory_at, kBytes);
    }
  }
}

template <bool kToMemory>
void copy_strided(const Transfer& transfer, uint64_t element_bytes, std::byte* stored, std::byte* memory) {
  switch (element_bytes) {
    case 1: return copy_axes<1, kToMemory>(transfer.axes, stored, memory);
    case 2: return copy_axes<2, kToMemory>(transfer.axes, stored, memory);
    case 4: return copy_axes<4, kToMemory>(transfer.axes, stored, memory);
    case 8: return copy_axes<8, kToMemory>(transfer.axes, stored, memory);
    default: return copy_axes<16, kToMemory>(transfer.axes, stored, memory);
  }
}

/// Calls `visit(transfer, stored_byte_offset, stored_byte_count, memory_byte_offset)` for each span of one piece.
template <typename Visit>
void for_each_span_of(const std::vector<RangeBox>& boxes, const Shape& memory_strides, const Layout& layout,
                      const Shape& origin, uint64_t element_bytes, const Visit& visit) {
  const auto bytes = [&](int64_t elements) { return static_cast<uint64_t>(elements) * element_bytes; };
  for (const RangeBox& box : boxes) {
    auto transfer = transfer_of(box, memory_strides, layout, origin);
    if (!transfer) continue;
    for_each_span(*transfer, static_cast<int64_t>(element_bytes), [&](const Transfer& part) {
      visit(part, bytes(part.stored), bytes(part.stored_span()), bytes(part.memory));
    });
  }
}

}  // namespace

std::string Tensor::read_string(Range range) const {
  std::string bytes(bytes_of(range.count, dtype), '\0');
  read(range, as_writable(bytes).data());
  return bytes;
}

const std::byte* Tensor::memory() const {
  const std::byte* bytes = is_row_major() ? pieces[0].bytes->memory() : nullptr;
  return bytes == nullptr ? nullptr : bytes + bytes_of(pieces[0].layout.offset, dtype);
}

Tensor Tensor::view(DType dtype, Bytes bytes, Layout layout) {
  layout.check_fits(size_of(dtype), bytes->size());
  Shape shape = layout.shape;
  Shape origin(shape.size());
  return {dtype, std::move(shape), {{std::move(bytes), std::move(layout), std::move(origin)}}};
}

bool Tensor::is_alias_of(const Tensor& other) const { return !pieces.empty() && alias_key() == other.alias_key(); }

bool Tensor::has_values_of(const Tensor& other) const {
  if (dtype != other.dtype || shape != other.shape) return false;
  return is_alias_of(other) || std::ranges::all_of(cut({0, count()}, kChunkElements), [&](Range range) {
           return read_string(range) == other.read_string(range);
         });
}

std::string Tensor::opening() const {
  return fmt::format("{}{}", name_of(dtype), shape_text(shape)) + read_string({0, std::min<int64_t>(count(), 64)});
}

std::string Tensor::alias_key() const {
  std::string key;
  for (const Piece& piece : pieces) {
    const auto& [sizes, strides, offset] = piece.layout;
    append(key, reinterpret_cast<uintptr_t>(piece.bytes.get()));
    append(key, dtype);
    append(key, offset);
    append(key, sizes.size());
    for (size_t axis = 0; axis < sizes.size(); ++axis)
      append(key, std::array{piece.origin[axis], sizes[axis], sizes[axis] > 1 ? strides[axis] : 0});
  }
  return key;
}

Tensor Tensor::permuted(const std::vector<size_t>& order) const {
  Tensor out{dtype, permute(shape, order), {}};
  for (const Piece& piece : pieces)
    out.pieces.push_back({piece.bytes, piece.layout.permuted(order), permute(piece.origin, order)});
  return out;
}

Tensor Tensor::box(const Shape& origin, const Shape& extent) const {
  Tensor out{dtype, extent, {}};
  for (Piece piece : pieces) {
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      const Range shared = intersect({origin[axis], extent[axis]}, {piece.origin[axis], piece.layout.shape[axis]});
      piece.layout.offset += (shared.first - piece.origin[axis]) * piece.layout.strides[axis];
      piece.layout.shape[axis] = shared.count;
      piece.origin[axis] = shared.first - origin[axis];
    }
    if (piece.layout.count() > 0) out.pieces.push_back(std::move(piece));
  }
  return out;
}

Tensor Tensor::rows(Range range) const {
  Shape origin(shape.size());
  Shape extent = shape;
  origin.at(0) = range.first;
  extent[0] = range.count;
  return box(origin, extent);
}

void Tensor::read(Range range, std::byte* out) const {
  if (range.count == 0) return;
  const DeviceBytes* const device = device_bytes();
  if (device != nullptr && device->read_view(dtype, pieces[0].layout, range, dtype, out, nullptr)) return;
  const uint64_t element_bytes = size_of(dtype);
  if (is_row_major()) {
    return pieces[0].bytes->read(static_cast<uint64_t>(pieces[0].layout.offset + range.first) * element_bytes,
                                 {out, static_cast<uint64_t>(range.count) * element_bytes});
  }
  const Shape strides = Layout::row_major(shape).strides;
  const std::vector<RangeBox> boxes = boxes_of(shape, strides, range);
  for (const Piece& piece : pieces) {
    // A stack of experts has hundreds of pieces, of which a range reaches few.
    if (!shape.empty() &&
        intersect({piece.origin[0] * strides[0], piece.layout.shape[0] * strides[0]}, range).count == 0)
      continue;
    for_each_span_of(boxes, strides, piece.layout, piece.origin, element_bytes,
                     [&](const Transfer& part, uint64_t offset, uint64_t size, uint64_t memory) {
                       if (part.is_plain()) return piece.bytes->read(offset, {out + memory, size});
                       const Buffer span(size);
                       piece.bytes->read(offset, span.span());
                       copy_strided<true>(part, element_bytes, span.data(), out + memory);
                     });
  }
}

void write_elements(WritableBytes& storage, const Layout& layout, uint64_t element_bytes, Range range,
                    const std::byte* values) {
  const Shape strides = Layout::row_major(layout.shape).strides;
  for_each_span_of(boxes_of(layout.shape, strides, range), strides, layout, Shape(strides.size()), element_bytes,
                   [&](const Transfer& part, uint64_t offset, uint64_t size, uint64_t memory) {
                     if (part.is_plain()) return storage.write(offset, {values + memory, size});
                     const Buffer span(size);
                     storage.read(offset, span.span());
                     copy_strided<false>(part, element_bytes, span.data(), const_cast<std::byte*>(values) + memory);
                     storage.write(offset, span.span());
                   });
}

}  // namespace pt2kit
