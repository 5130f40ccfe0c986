#pragma once

#include "formats/quantized/block_codec.h"

namespace pt2kit {

/// Integers of 4 or 8 bits in words of 32, as compressed-tensors packs them: the lowest bits first, and each counted
/// from the least integer. Codes are packed along a row, and zero points down a column.
class PackedIntegerCodec final : public Codec {
 public:
  /// `scheme` gives the integers as int8. Its blocks must be whole words of one row.
  PackedIntegerCodec(BlockScheme scheme, int64_t bits) : integers_(std::move(scheme)), bits_(bits) {}

  Codes encode(const Unquantized& floats) const override;
  Tensor decode(const Codes& codes) const override;
  Shape block(const Shape& shape) const override {
    return values_per_element(is_symmetric() ? Part::scales : Part::zero_points, shape);
  }
  Shape values_per_element(Part part, const Shape& shape) const override;
  bool has_separate_rows() const override { return is_symmetric(); }
  bool has_layout_of(const Codec& other) const override;
  std::optional<Recipe> recipe() const override { return integers_.recipe(); }
  bool follow(Recipe wanted, DType /*given_as*/) override { return wanted == integers_.recipe(); }
  std::unique_ptr<Codec> clone() const override { return std::make_unique<PackedIntegerCodec>(*this); }

 private:
  bool is_symmetric() const { return integers_.scheme.fixed_zero.has_value(); }

  BlockCodec integers_;
  int64_t bits_;
};

}  // namespace pt2kit
