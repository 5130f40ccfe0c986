#include "formats/numeric/cast.h"

#include <algorithm>

#include "formats/io/buffer.h"
#include "formats/numeric/vector_kernels.h"
#include "formats/tensor/device_bytes.h"

namespace pt2kit {
namespace {

bool has_vector_cast(DType dtype) {
  return is_floating(dtype) && dtype != DType::float64 && dtype != DType::float8_e8m0fnu;
}

}  // namespace

void tally_copied(DType dtype, const std::byte* values, size_t count, CastTally& tally) {
  const NonFinite found = count_non_finite(dtype, values, count);
  tally.nan += found.nan;
  tally.infinite += found.infinite;
  tally.positive_infinite += found.positive_infinite;
}

void cast(DType from, const std::byte* in, DType to, std::byte* out, size_t count, CastTally& tally) {
  if (count == 0) return;
  if (from == to) {
    std::memcpy(out, in, count * size_of(to));
    tally_copied(to, out, count, tally);
    return;
  }
  const NumberFormat source = info(from).format;
  const NumberFormat target = info(to).format;
  if (has_vector_cast(from) && has_vector_cast(to))
    return vector_kernels().cast_floats(source, in, target, out, count, tally);
  CastTally local;
  for (size_t i = 0; i < count; ++i) {
    store_element(out, i, target.bytes, cast_element(load_element(in, i, source.bytes), source, target, local));
  }
  tally.merge(local);
}

NonFinite count_non_finite(DType dtype, const std::byte* values, size_t count) {
  if (is_complex(dtype)) return count_non_finite(component_of(dtype), values, count * 2);
  return is_floating(dtype) ? vector_kernels().count_non_finite(info(dtype).format, values, count) : NonFinite();
}

void read_as(const Tensor& tensor, Range range, DType to, std::byte* out, CastTally& tally) {
  const DeviceBytes* const device = tensor.device_bytes();
  if (device != nullptr && device->read_view(tensor.dtype, tensor.pieces[0].layout, range, to, out, &tally)) return;
  // A strided read costs a call for each run of neighbours, and a read from a GPU costs a wait. Both want longer blocks
  // than the cache would choose.
  const int64_t block = tensor.is_row_major() && device == nullptr ? 1 << 16 : 1 << 20;
  const Buffer raw(tensor.dtype == to ? 0 : static_cast<size_t>(std::min(block, range.count)) * size_of(tensor.dtype));
  for (int64_t done = 0; done < range.count; done += block) {
    const Range part{range.first + done, std::min(block, range.count - done)};
    std::byte* target = out + static_cast<size_t>(done) * size_of(to);
    if (tensor.dtype == to) {
      tensor.read(part, target);
      tally_copied(to, target, static_cast<size_t>(part.count), tally);
    } else {
      tensor.read(part, raw.data());
      cast(tensor.dtype, raw.data(), to, target, static_cast<size_t>(part.count), tally);
    }
  }
}

}  // namespace pt2kit
