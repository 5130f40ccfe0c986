#pragma once

#include "formats/quantized/block_grid.h"
#include "formats/quantized/encoding.h"
#include "formats/quantized/recipe.h"

namespace pt2kit {

/// The stored tensors that a quantized weight's values follow from. Scales and zero points may have any shape with the
/// right count.
struct Codes {
  Tensor codes;
  std::optional<Tensor> scales = {};
  std::optional<Tensor> zero_points = {};
};

/// How the floats of one kind of quantized weight become stored tensors, and back. A new kind is one subclass.
class Codec {
 public:
  virtual ~Codec() = default;

  // `encode` and `decode` read nothing until their result is read.
  virtual Codes encode(const Unquantized& floats) const = 0;
  /// The values in float32, rounded once.
  virtual Tensor decode(const Codes& codes) const = 0;

  /// The shape of the values of a weight that share a scale. Each block is encoded apart from the others.
  virtual Shape block(const Shape& shape) const = 0;
  BlockGrid grid(const Shape& shape) const { return {shape, block(shape)}; }
  /// The elements of the tensor of codes that hold some bands. Their scales are `grid(shape).scales_of(bands)`.
  virtual Range codes_of(const Shape& shape, Range bands) const = 0;
  /// Whether each row is a band, so that rows can be encoded without the rest of the weight.
  virtual bool has_separate_rows() const = 0;
  /// Whether the other codec's stored tensors mean the same to this one.
  virtual bool has_layout_of(const Codec& other) const = 0;

  /// The library whose arithmetic `encode` follows. Nothing if only one library makes this layout.
  virtual std::optional<Recipe> recipe() const { return std::nullopt; }
  /// Makes `encode` follow a recipe, for floats of the dtype `given_as`. Returns false if that library does not make
  /// this layout.
  virtual bool follow(Recipe /*recipe*/, DType /*given_as*/) { return true; }
  virtual std::unique_ptr<Codec> clone() const = 0;

 protected:
  Codec() = default;
  Codec(const Codec&) = default;
  Codec& operator=(const Codec&) = default;
};

}  // namespace pt2kit
