#include "formats/quantized/row_codec.h"

#include <cmath>
#include "formats/io/buffer.h"
#include "formats/numeric/cast.h"
#include "formats/support/fail.h"
#include "formats/tensor/computed.h"

namespace pt2kit {
namespace {

struct RowParams {
  float scale = 1;
  float bias = 0;
};

class RowPacker {
 public:
  explicit RowPacker(const RowScheme& scheme)
      : scheme_(scheme),
        columns_(static_cast<size_t>(scheme.columns)),
        dtype_(scheme.bits == 32 || scheme.params == RowScheme::Params::floats_last ? DType::float32 : DType::float16),
        codes_at_(scheme.params == RowScheme::Params::halves_first ? scheme.param_bytes() : 0),
        params_at_(codes_at_ > 0 ? 0 : scheme.code_bytes()) {}

  /// Encodes values into a row that holds zeros. Returns false if a value, the scale or the bias is not finite.
  bool encode(const float* values, std::byte* row) const {
    CastTally tally;
    if (scheme_.bits > 8) {
      cast(DType::float32, reinterpret_cast<const std::byte*>(values), dtype_, row, columns_, tally);
      return tally.nan + tally.infinite + tally.overflow == 0;
    }
    Extremes extremes = vector_kernels().extremes(values, columns_);
    if (!extremes.is_finite) return false;
    // The row's first zero gives the sign.
    if (extremes.min == 0) extremes.min = *std::find(values, values + columns_, 0.0F);
    float factor = 1;
    const RowParams params = choose(extremes, factor);
    if (!std::isfinite(params.scale) || !std::isfinite(params.bias)) return false;
    cast(DType::float32, reinterpret_cast<const std::byte*>(&params), dtype_, row + params_at_, 2, tally);
    const Buffer levels(columns_ * sizeof(float));
    vector_kernels().map_values({.shift = -params.bias, .factor = factor, .rounds = true, .low = 0, .high = largest()},
                                values, levels.as<float>(), columns_);
    std::byte* codes = row + codes_at_;
    if (scheme_.bits == 8) vector_kernels().narrow_codes(levels.as<float>(), codes, columns_);
    for (size_t i = 0, bit = 0; scheme_.bits < 8 && i < columns_; ++i, bit += static_cast<size_t>(scheme_.bits))
      codes[bit / 8] |= static_cast<std::byte>(static_cast<unsigned>(levels.as<float>()[i]) << (bit % 8));
    return true;
  }

  /// Reads a row's codes as numbers, or its floats.
  void read_levels(const std::byte* row, float* out) const {
    CastTally ignored;
    if (scheme_.bits > 8)
      return cast(dtype_, row, DType::float32, reinterpret_cast<std::byte*>(out), columns_, ignored);
    if (scheme_.bits == 8) return vector_kernels().widen_codes(row + codes_at_, false, out, columns_);
    const unsigned mask = (1U << scheme_.bits) - 1;
    for (size_t i = 0, bit = 0; i < columns_; ++i, bit += static_cast<size_t>(scheme_.bits))
      out[i] = static_cast<float>(static_cast<unsigned>((row + codes_at_)[bit / 8]) >> (bit % 8) & mask);
  }

  /// Turns a row's codes into values.
  void scale(const std::byte* row, float* levels) const {
    if (scheme_.bits > 8) return;
    RowParams params;
    CastTally ignored;
    cast(dtype_, row + params_at_, DType::float32, reinterpret_cast<std::byte*>(&params), 2, ignored);
    // A code times a float16 is exact in float32, so that sum is rounded once too.
    if (dtype_ == DType::float16 && std::isfinite(params.scale + params.bias))
      return vector_kernels().map_values({.factor = params.scale, .before = params.bias}, levels, levels, columns_);
    for (float& value : std::span(levels, columns_))
      value = static_cast<float>(double{value} * params.scale + params.bias);
  }

 private:
  float largest() const { return static_cast<float>((1 << scheme_.bits) - 1); }

  RowParams choose(const Extremes& row, float& factor) const {
    if (dtype_ == DType::float32) {
      factor = largest() / (row.max - row.min + 1e-8F);
      return {(row.max - row.min) / largest(), row.min};
    }
    // The codes are chosen for the rounded scale and bias, which are what a lookup will use.
    const float bias = rounded(row.min, dtype_);
    const float scale = rounded((row.max - bias) / largest(), dtype_);
    factor = scale == 0 ? 1 : 1 / scale;
    return {scale == 0 ? 1 : scale, bias};
  }

  RowScheme scheme_;
  size_t columns_;
  DType dtype_;  // The dtype of a row's scale and bias, or of its floats.
  int64_t codes_at_;
  int64_t params_at_;
};

/// Calls `make` for each batch of the rows that `range` reaches into, and copies out the part that is wanted.
template <typename Make>
void by_whole_rows(Range range, int64_t row_length, int64_t columns, DType dtype, std::byte* out, const Make& make) {
  const Range rows{range.first / row_length, divide_up(range.end(), row_length) - range.first / row_length};
  for (const Range batch : cut(rows, std::max<int64_t>(kCodedElements / columns, 1))) {
    const Range all{batch.first * row_length, batch.count * row_length};
    const Buffer made(bytes_of(all.count, dtype));
    make(batch, made);
    const Range part = intersect(range, all);
    std::memcpy(out + bytes_of(part.first - range.first, dtype), made.data() + bytes_of(part.first - all.first, dtype),
                bytes_of(part.count, dtype));
  }
}

void encode_batch(const RowScheme& scheme, const Unquantized& floats, Range rows, const Buffer& out) {
  const RowPacker packer(scheme);
  const Range elements{rows.first * scheme.columns, rows.count * scheme.columns};
  const Buffer values(bytes_of(elements.count, DType::float32));
  const Buffer decoded(values.size());
  const Buffer old_values(floats.previous ? values.size() : 0);
  const Buffer old_rows(floats.previous ? out.size() : 0);
  const Buffer old_levels(bytes_of(scheme.columns, DType::float32));
  read_rounded(floats.values, elements, DType::float32, values.as<float>());
  if (floats.previous) {
    read_rounded(floats.previous->values, elements, DType::float32, old_values.as<float>());
    floats.previous->codes.read({rows.first * scheme.row_bytes(), rows.count * scheme.row_bytes()}, old_rows.data());
  }
  std::memset(out.data(), 0, out.size());
  EncodeTally::Figures figures;
  for (int64_t at = 0, byte = 0; at < elements.count; at += scheme.columns, byte += scheme.row_bytes()) {
    float* levels = decoded.as<float>() + at;
    if (!packer.encode(values.as<float>() + at, out.data() + byte))
      figures.unsound += static_cast<uint64_t>(scheme.columns);
    packer.read_levels(out.data() + byte, levels);
    if (floats.previous) {
      packer.read_levels(old_rows.data() + byte, old_levels.as<float>());
      figures.count_erased(old_values.as<float>() + at, values.as<float>() + at, old_levels.as<float>(), levels,
                           static_cast<size_t>(scheme.columns));
    }
    packer.scale(out.data() + byte, levels);
  }
  figures.add(vector_kernels().deviation(values.as<float>(), decoded.as<float>(), static_cast<size_t>(elements.count)));
  floats.tally->add(figures);
}

void decode_batch(const RowScheme& scheme, const Tensor& table, Range rows, const Buffer& out) {
  const RowPacker packer(scheme);
  const Buffer bytes(static_cast<size_t>(rows.count * scheme.row_bytes()));
  table.read({rows.first * scheme.row_bytes(), rows.count * scheme.row_bytes()}, bytes.data());
  for (int64_t row = 0; row < rows.count; ++row) {
    packer.read_levels(bytes.data() + row * scheme.row_bytes(), out.as<float>() + row * scheme.columns);
    packer.scale(bytes.data() + row * scheme.row_bytes(), out.as<float>() + row * scheme.columns);
  }
}

}  // namespace

int64_t RowScheme::row_bytes() const { return round_up(code_bytes() + param_bytes(), alignment); }

Codes RowCodec::encode(const Unquantized& floats) const {
  const auto make = [scheme = scheme_, floats](Range range, std::byte* out) {
    by_whole_rows(range, scheme.row_bytes(), scheme.columns, DType::uint8, out,
                  [&](Range rows, const Buffer& made) { encode_batch(scheme, floats, rows, made); });
  };
  return {computed_tensor(floats.values.pieces.at(0).bytes->name(), DType::uint8,
                          {floats.values.shape[0], scheme_.row_bytes()}, make)};
}

Tensor RowCodec::decode(const Codes& codes) const {
  const auto make = [scheme = scheme_, table = codes.codes](Range range, std::byte* out) {
    by_whole_rows(range, scheme.columns, scheme.columns, DType::float32, out,
                  [&](Range rows, const Buffer& made) { decode_batch(scheme, table, rows, made); });
  };
  return computed_tensor(codes.codes.pieces.at(0).bytes->name(), DType::float32,
                         {codes.codes.shape[0], scheme_.columns}, make);
}

bool RowCodec::has_layout_of(const Codec& other) const {
  const auto* rows = dynamic_cast<const RowCodec*>(&other);
  return rows != nullptr && scheme_ == rows->scheme_;
}

}  // namespace pt2kit
