#pragma once

#include "formats/checkpoint/lora.h"
#include "lib/edit/edit.h"

namespace pt2kit {

/// Adds a low-rank product in float32, and rounds once.
class LoraEdit final : public Edit {
 public:
  /// Fails unless the product, or its transpose, has the weight's shape. `is_square_transposed` decides for a square
  /// weight, whose shape fits both.
  LoraEdit(const LoraPair& pair, bool is_square_transposed, DType dtype, const Shape& shape);

  void apply(Range range, std::byte* values, EditTally& tally) const override;
  void apply_to(StagedTile& staged, Range range, Outcome& outcome) const override;
  /// Compares the factors by value, since PEFT saves the factors of a tie under each name.
  bool same_as(const Edit& other) const override;
  bool overwrites_all() const override { return base_.has_value(); }
  bool is_repeatable() const override { return base_.has_value(); }

 private:
  void merge_matrix(const Tensor& left_factor, const Tensor& right_factor, Range range, std::byte* values,
                    EditTally& tally) const;

  Tensor left_;   // A row of it for each row of the weight.
  Tensor right_;  // The right factor has a row for each unit of rank.
  std::optional<Tensor> base_;
  float scale_;
  DType dtype_;
  bool is_stacked_;  // Whether both factors have an axis in front, with one entry for each matrix of the weight.
};

}  // namespace pt2kit
