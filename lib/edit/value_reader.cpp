#include "lib/edit/value_reader.h"

#include "formats/io/buffer.h"
#include "formats/numeric/cast.h"
#include "formats/numeric/quantize.h"

namespace pt2kit {

Shape ValueReader::shape() const {
  Shape result = source.shape;
  if (quantized_bits != 0) result.back() = quantized_row_bytes(quantized_bits, result.back());
  return result;
}

void ValueReader::read(Range range, std::byte* out, EditTally& tally) const {
  if (quantized_bits == 0) return read_as(source, range, dtype, out, tally.cast);
  const int64_t columns = source.shape.back();
  const int64_t row_bytes = quantized_row_bytes(quantized_bits, columns);
  const Buffer packed(static_cast<size_t>(row_bytes));
  const int64_t first_row = range.first / row_bytes;
  const Range rows{first_row, (range.end() + row_bytes - 1) / row_bytes - first_row};
  for (const Range batch : cut(rows, std::max<int64_t>(kChunkElements / 4 / columns, 1))) {
    const Buffer floats(bytes_of(batch.count * columns, DType::float32));
    CastTally widening;
    read_as(source, {batch.first * columns, batch.count * columns}, DType::float32, floats.data(), widening);
    tally.cast.overflow += widening.overflow;
    for (int64_t row = batch.first; row < batch.end(); ++row) {
      const float* values = floats.as<float>() + (row - batch.first) * columns;
      const bool finite =
          quantize_row(quantized_bits, {values, static_cast<size_t>(columns)}, packed.data(), tally.cast.max_error);
      const Range part = intersect(range, {row * row_bytes, row_bytes});
      // A row that two ranges share is counted by the one that it begins in.
      if (!finite && part.first == row * row_bytes) ++tally.unquantizable;
      std::memcpy(out + (part.first - range.first), packed.data() + (part.first - row * row_bytes),
                  static_cast<size_t>(part.count));
    }
  }
}

}  // namespace pt2kit
