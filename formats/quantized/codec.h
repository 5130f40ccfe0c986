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
  std::optional<Tensor> global_scale = {};  // NVFP4's one scale of all the other scales.
};

/// A box of a tensor of this shape that has `length` values of one row.
Shape along_rows(const Shape& shape, int64_t length);

/// How the floats of one kind of quantized weight become stored tensors, and back. A new kind is one subclass.
class Codec {
 public:
  enum class Part : uint8_t { codes, scales, zero_points };

  virtual ~Codec() = default;

  // `encode` and `decode` read nothing until their result is read.
  virtual Codes encode(const Unquantized& floats) const = 0;
  /// The values in float32, rounded once.
  virtual Tensor decode(const Codes& codes) const = 0;

  /// The shape of the smallest box of a weight whose values are encoded apart from the others. They share a scale, or a
  /// word of zero points.
  virtual Shape block(const Shape& shape) const = 0;
  BlockGrid grid(const Shape& shape) const { return {shape, block(shape)}; }
  /// The box of a weight's values that one element of a part stands for.
  virtual Shape values_per_element(Part part, const Shape& shape) const {
    return part == Part::codes ? Shape(shape.size(), 1) : block(shape);
  }
  /// The elements of a part that hold some bands.
  virtual Range elements_of(Part part, const Shape& shape, Range bands) const;
  /// Whether each row is a band, so that rows can be encoded without the rest of the weight.
  virtual bool has_separate_rows() const = 0;
  /// Whether the other codec's stored tensors mean the same to this one.
  virtual bool has_layout_of(const Codec& other) const = 0;

  /// The library whose arithmetic `encode` follows. Nothing if only one library makes this layout.
  virtual std::optional<Recipe> recipe() const { return std::nullopt; }
  /// Makes `encode` follow a recipe, for floats of the dtype `given_as`. Returns false if that library does not make
  /// this layout.
  virtual bool follow(Recipe /*recipe*/, DType /*given_as*/) { return true; }
  /// Returns the global scale for values up to `peak`. A codec without a global scale returns 1.
  virtual float global_scale_for(float /*peak*/) const { return 1; }
  /// Returns the largest value that a global scale reaches. A codec without a global scale returns 0.
  virtual float peak_for(float /*global_scale*/) const { return 0; }
  virtual std::unique_ptr<Codec> clone() const = 0;

 protected:
  Codec() = default;
  Codec(const Codec&) = default;
  Codec& operator=(const Codec&) = default;
};

}  // namespace pt2kit
