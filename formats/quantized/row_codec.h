#pragma once

#include "formats/quantized/codec.h"

namespace pt2kit {

/// An embedding table whose rows are bytes. A row of 2, 4 or 8 bits holds its codes, each of which stands for
/// `code * scale + bias`, with its scale and its bias. A row of 16 or 32 bits holds floats.
struct RowScheme {
  enum class Params : uint8_t {
    halves_first,  // FBGEMM's table-batched embeddings.
    halves_last,   // PyTorch's tables of 4 and 2 bits.
    floats_last,   // And of 8 bits.
  };

  int64_t columns = 0;
  int64_t bits = 8;
  Params params = Params::halves_first;
  int64_t alignment = 1;  // Zeros pad each row to a multiple of this many bytes.

  bool operator==(const RowScheme&) const = default;
  int64_t code_bytes() const { return (columns * bits + 7) / 8; }
  int64_t param_bytes() const { return bits > 8 ? 0 : params == Params::floats_last ? 8 : 4; }
  int64_t row_bytes() const;
};

/// Packs each row bit for bit as FBGEMM and PyTorch do. The rows are the only stored tensor.
class RowCodec final : public Codec {
 public:
  explicit RowCodec(const RowScheme& scheme) : scheme_(scheme) {}

  Codes encode(const Unquantized& floats) const override;
  Tensor decode(const Codes& codes) const override;
  Shape block(const Shape& shape) const override { return {1, shape[1]}; }
  Range elements_of(Part /*part*/, const Shape& /*shape*/, Range bands) const override {
    return {bands.first * scheme_.row_bytes(), bands.count * scheme_.row_bytes()};
  }
  bool has_separate_rows() const override { return true; }
  bool has_layout_of(const Codec& other) const override;
  std::unique_ptr<Codec> clone() const override { return std::make_unique<RowCodec>(*this); }

 private:
  RowScheme scheme_;
};

}  // namespace pt2kit
