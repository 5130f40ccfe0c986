#pragma once

#include "formats/quantized/codec.h"

namespace pt2kit {

/// Codes of one byte with a scale for each block. Encoding holds only a few numbers for each 32,768 values, and gives
/// scales and zero points in float32.
class BlockCodec final : public Codec {
 public:
  explicit BlockCodec(BlockScheme own) : scheme(std::move(own)) {}

  Codes encode(const Unquantized& floats) const override;
  Tensor decode(const Codes& codes) const override;
  Shape block(const Shape& /*shape*/) const override { return scheme.block; }
  bool has_separate_rows() const override { return scheme.block[0] == 1; }
  bool has_layout_of(const Codec& other) const override;
  std::optional<Recipe> recipe() const override { return scheme.recipe; }
  bool follow(Recipe wanted, DType given_as) override;
  std::unique_ptr<Codec> clone() const override { return std::make_unique<BlockCodec>(*this); }

  BlockScheme scheme;
};

}  // namespace pt2kit
