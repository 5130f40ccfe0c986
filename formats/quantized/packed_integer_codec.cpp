#include "formats/quantized/packed_integer_codec.h"

#include "formats/io/buffer.h"
#include "formats/numeric/cast.h"
#include "formats/support/fail.h"
#include "formats/tensor/computed.h"

namespace pt2kit {
namespace {

constexpr int64_t kWordBits = 32;

const std::string& source_name_of(const Tensor& tensor) { return tensor.pieces.at(0).bytes->name(); }

// A word is little-endian, so packing along a row works on its bytes.
Tensor packed_along_rows(const Tensor& codes, int64_t bits) {
  const int64_t per_word = kWordBits / bits;
  Shape shape = codes.shape;
  shape.back() /= per_word;
  return computed_tensor(source_name_of(codes), DType::int32, shape, [=](Range range, std::byte* out) {
    const Buffer buffer(static_cast<size_t>(range.count * per_word));
    codes.read({range.first * per_word, range.count * per_word}, buffer.data());
    const auto* in = buffer.as<uint8_t>();
    const size_t size = bytes_of(range.count, DType::int32);
    if (bits == 8) {
      for (size_t i = 0; i < size; ++i) out[i] = std::byte(in[i] ^ 0x80);
    } else {
      for (size_t i = 0; i < size; ++i) out[i] = std::byte(((in[2 * i] & 15) | in[2 * i + 1] << 4) ^ 0x88);
    }
  });
}

int8_t integer_in(uint32_t word, int64_t place, int64_t bits) {
  return static_cast<int8_t>(static_cast<int>(word >> (place * bits) & ((1U << bits) - 1)) - (1 << (bits - 1)));
}

Tensor unpacked_along_rows(const Tensor& words, int64_t bits) {
  const int64_t per_word = kWordBits / bits;
  Shape shape = words.shape;
  shape.back() *= per_word;
  return computed_tensor(source_name_of(words), DType::int8, shape, [=](Range range, std::byte* out) {
    const Range held{range.first / per_word, divide_up(range.end(), per_word) - range.first / per_word};
    std::vector<uint32_t> stored(static_cast<size_t>(held.count));
    words.read(held, reinterpret_cast<std::byte*>(stored.data()));
    std::vector<int8_t> all(stored.size() * static_cast<size_t>(per_word));
    int8_t* next = all.data();
    for (const uint32_t word : stored) {
      for (int64_t place = 0; place < per_word; ++place) *next++ = integer_in(word, place, bits);
    }
    std::memcpy(out, all.data() + range.first % per_word, static_cast<size_t>(range.count));
  });
}

/// The last words may have room for more rows than there are. Those places hold zeros.
Tensor packed_down_columns(const Tensor& zero_points, int64_t bits) {
  const int64_t per_word = kWordBits / bits;
  const int64_t columns = zero_points.shape.at(1);
  const Shape shape{divide_up(zero_points.shape[0], per_word), columns};
  return computed_tensor(source_name_of(zero_points), DType::int32, shape, [=](Range range, std::byte* out) {
    for (const Range row : cut_at_multiples(range, columns)) {
      const Range all =
          intersect({row.first / columns * per_word * columns, per_word * columns}, {0, zero_points.count()});
      std::vector<int32_t> points(static_cast<size_t>(all.count));
      CastTally ignored;
      read_as(zero_points, all, DType::int32, reinterpret_cast<std::byte*>(points.data()), ignored);
      for (int64_t at = row.first; at < row.end(); ++at) {
        uint32_t word = 0;
        for (int64_t place = 0; place * columns < all.count; ++place) {
          const int32_t point = points[static_cast<size_t>(place * columns + at % columns)];
          word |= static_cast<uint32_t>(point + (1 << (bits - 1))) << (place * bits);
        }
        std::memcpy(out + bytes_of(at - range.first, DType::int32), &word, sizeof word);
      }
    }
  });
}

Tensor unpacked_down_columns(const Tensor& words, int64_t rows, int64_t bits) {
  const int64_t per_word = kWordBits / bits;
  const int64_t columns = words.shape.at(1);
  return computed_tensor(source_name_of(words), DType::int8, {rows, columns}, [=](Range range, std::byte* out) {
    for (const Range part : cut_at_multiples(range, columns)) {
      const int64_t row = part.first / columns;
      std::vector<uint32_t> stored(static_cast<size_t>(part.count));
      words.read({row / per_word * columns + part.first % columns, part.count},
                 reinterpret_cast<std::byte*>(stored.data()));
      std::ranges::transform(stored, out + (part.first - range.first),
                             [&](uint32_t word) { return std::byte(integer_in(word, row % per_word, bits)); });
    }
  });
}

}  // namespace

Codes PackedIntegerCodec::encode(const Unquantized& floats) const {
  Unquantized own = floats;
  if (own.previous) own.previous->codes = unpacked_along_rows(own.previous->codes, bits_);
  const Codes plain = integers_.encode(own);
  Codes codes{packed_along_rows(plain.codes, bits_), plain.scales};
  if (!is_symmetric() && plain.zero_points) codes.zero_points = packed_down_columns(*plain.zero_points, bits_);
  return codes;
}

Tensor PackedIntegerCodec::decode(const Codes& codes) const {
  Codes plain{unpacked_along_rows(codes.codes, bits_), codes.scales};
  if (codes.zero_points) plain.zero_points = unpacked_down_columns(*codes.zero_points, codes.codes.shape[0], bits_);
  return integers_.decode(plain);
}

Shape PackedIntegerCodec::values_per_element(Part part, const Shape& shape) const {
  if (part == Part::codes) return along_rows(shape, kWordBits / bits_);
  Shape values = integers_.scheme.block;
  if (part == Part::zero_points) values[0] = kWordBits / bits_;
  return values;
}

bool PackedIntegerCodec::has_layout_of(const Codec& other) const {
  const auto* words = dynamic_cast<const PackedIntegerCodec*>(&other);
  return words != nullptr && words->bits_ == bits_ && integers_.has_layout_of(words->integers_);
}

}  // namespace pt2kit
