#include "formats/quantized/encoding.h"

#include "formats/io/buffer.h"
#include "formats/numeric/cast.h"
#include "formats/tensor/computed.h"

namespace pt2kit {

void EncodeTally::Figures::add(const Deviation& other) {
  error = {std::max(error.largest, other.largest), error.squares + other.squares,
           error.squares_of_exact + other.squares_of_exact};
}

void EncodeTally::Figures::count_erased(const float* old_values, const float* values, const float* old_levels,
                                        const float* levels, size_t count) {
  for (size_t i = 0; i < count; ++i) {
    const uint64_t differs = old_values[i] != values[i] ? 1 : 0;
    changed += differs;
    erased += differs & (old_levels[i] == levels[i] ? 1 : 0);
  }
}

void EncodeTally::add(const Figures& other) {
  const std::lock_guard lock(mutex_);
  figures_.add(other.error);
  figures_.unsound += other.unsound;
  figures_.changed += other.changed;
  figures_.erased += other.erased;
}

Tensor computed_scalar(std::function<float()> value) {
  return computed_tensor("a global scale", DType::float32, {1},
                         [value = std::move(value)](Range range, std::byte* out) {
                           const float scalar = value();
                           std::memcpy(out, &scalar, bytes_of(range.count, DType::float32));
                         });
}

void round_all(float* values, size_t count, DType dtype) {
  if (size_of(dtype) >= sizeof(float)) return;
  const Buffer narrow(count * size_of(dtype));
  CastTally tally;
  cast(DType::float32, reinterpret_cast<std::byte*>(values), dtype, narrow.data(), count, tally);
  for (size_t i = 0; tally.overflow > 0 && i < count; ++i) values[i] = rounded(values[i], dtype);
  if (tally.overflow == 0)
    cast(dtype, narrow.data(), DType::float32, reinterpret_cast<std::byte*>(values), count, tally);
}

float rounded(float value, DType dtype) {
  if (size_of(dtype) >= sizeof(float)) return value;
  CastTally tally;
  const NumberFormat format = info(dtype).format;
  const auto result = static_cast<float>(
      to_double(cast_element(reinterpret_bits<uint32_t>(value), info(DType::float32).format, format, tally), format));
  return tally.overflow > 0 ? value * std::numeric_limits<float>::infinity() : result;
}

void read_rounded(const Tensor& values, Range range, DType dtype, float* out) {
  CastTally tally;
  if (values.dtype == DType::bfloat16) {
    const Buffer stored(bytes_of(range.count, values.dtype));
    values.read(range, stored.data());
    vector_kernels().widen_bfloat16(stored.as<uint16_t>(), out, static_cast<size_t>(range.count));
  } else {
    read_as(values, range, DType::float32, reinterpret_cast<std::byte*>(out), tally);
  }
  if (tally.overflow > 0) out[0] = std::numeric_limits<float>::infinity();
  if (values.dtype != dtype) round_all(out, static_cast<size_t>(range.count), dtype);
}

}  // namespace pt2kit
