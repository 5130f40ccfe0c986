#pragma once

#include "formats/quantized/codec.h"

namespace pt2kit {

/// Small floats with one byte of scale for each short group of a row: NVFP4, MXFP4 and MXFP8.
struct MicroScheme {
  enum class Format : uint8_t { nvfp4, mxfp4, mxfp8 };

  Format format = Format::nvfp4;
  Recipe recipe = Recipe::compressed_tensors;  // Either compressed-tensors or ModelOpt.
  DType working = DType::bfloat16;             // The dtype of the float model.
  DType scales = DType::float8_e4m3fn;

  int64_t group() const { return format == Format::nvfp4 ? 16 : 32; }
  int64_t codes_per_byte() const { return format == Format::mxfp8 ? 1 : 2; }
};

/// Encodes bit for bit as compressed-tensors and ModelOpt do. Two codes of four bits share a byte, the first in its low
/// half. The length of a row must be a multiple of the group.
class MicroCodec final : public Codec {
 public:
  explicit MicroCodec(const MicroScheme& scheme) : scheme_(scheme) {}

  Codes encode(const Unquantized& floats) const override;
  Tensor decode(const Codes& codes) const override;
  Shape block(const Shape& shape) const override { return along_rows(shape, scheme_.group()); }
  Shape values_per_element(Part part, const Shape& shape) const override {
    return part == Part::codes ? along_rows(shape, scheme_.codes_per_byte()) : block(shape);
  }
  bool has_separate_rows() const override { return true; }
  bool has_layout_of(const Codec& other) const override;
  std::optional<Recipe> recipe() const override { return scheme_.recipe; }
  bool follow(Recipe wanted, DType given_as) override;
  float global_scale_for(float peak) const override;
  float peak_for(float global_scale) const override;
  std::unique_ptr<Codec> clone() const override { return std::make_unique<MicroCodec>(*this); }

 private:
  MicroScheme scheme_;
};

}  // namespace pt2kit
