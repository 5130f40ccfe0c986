#include "lib/edit/lora_edit.h"

#include "formats/io/buffer.h"
#include "formats/numeric/cast.h"
#include "formats/numeric/low_rank.h"
#include "formats/support/fail.h"
#include "formats/tensor/views.h"
#include "lib/edit/staged_tile.h"

namespace pt2kit {

LoraEdit::LoraEdit(const LoraPair& pair, bool is_square_transposed, DType dtype, const Shape& shape)
    : left_(pair.b),
      right_(pair.a),
      base_(pair.base),
      scale_(pair.scale),
      dtype_(dtype),
      is_stacked_(pair.is_stacked()) {
  if (!is_floating(dtype) || dtype == DType::float64)
    refuse("it is {}, and a LoRA is merged only into floats of up to 32 bits", name_of(dtype));
  const Shape product = pair.product_shape();
  const size_t rows = pair.is_stacked() ? 1 : 0;
  Shape turned = product;
  std::swap(turned[rows], turned[rows + 1]);
  // A stack that pt2kit has made of the parts of a fused weight has a matrix for each part.
  const bool is_of_parts = pair.stack == LoraPair::Stack::as_given;
  const bool fits =
      is_of_parts ? !shape.empty() && shape.back() == product.back() && element_count(shape) == element_count(product)
                  : shape == product && !pair.is_embedding;
  const bool fits_transposed =
      !is_of_parts && product.size() == rows + 2 && pair.b.shape.size() == rows + 2 && shape == turned;
  if (fits_transposed && (is_square_transposed || !fits)) {
    left_ = transposed(pair.a, rows, rows + 1);
    right_ = transposed(pair.b, rows, rows + 1);
  } else if (!fits) {
    refuse("expected shape {}, but the LoRA's B {} and A {} do not give it", shape_text(shape),
           shape_text(pair.b.shape), shape_text(pair.a.shape));
  }
  if (base_ && base_->shape != shape)
    refuse("expected shape {}, found {}", shape_text(shape), shape_text(base_->shape));
}

void LoraEdit::apply(Range range, std::byte* values, EditTally& tally) const {
  if (!is_stacked_) return merge_matrix(left_, right_, range, values, tally);
  const int64_t each = left_.shape[1] * right_.shape[2];
  for (int64_t at = range.first; at < range.end();) {
    const Range part{at % each, std::min(range.end() - at, each - at % each)};
    merge_matrix(selected(left_, 0, at / each), selected(right_, 0, at / each), part,
                 values + bytes_of(at - range.first, dtype_), tally);
    at += part.count;
  }
}

void LoraEdit::merge_matrix(const Tensor& left_factor, const Tensor& right_factor, Range range, std::byte* values,
                            EditTally& tally) const {
  LowRankMerge merge = low_rank_merge(right_factor, scale_, range);
  const Range factors = left_factors(merge, range);
  const Buffer left(bytes_of(factors.count, DType::float32));
  const Buffer right(bytes_of(right_factor.count(), DType::float32));
  const Buffer base(base_ ? bytes_of(range.count, DType::float32) : 0);
  CastTally ignored;
  read_as(left_factor, factors, DType::float32, left.data(), ignored);
  read_as(right_factor, {0, right_factor.count()}, DType::float32, right.data(), ignored);
  if (base_) {
    read_as(*base_, range, DType::float32, base.data(), ignored);
    cast(DType::float32, base.data(), dtype_, values, static_cast<size_t>(range.count), ignored);
  }
  merge.values = values;
  merge.left = left.as<float>();
  merge.right = right.as<float>();
  MergeTally merged;
  merge_low_rank(dtype_, merge, base_ ? base.as<float>() : nullptr, merged);
  tally.merge({.cast = merged.cast, .erased = merged.erased});
}

bool LoraEdit::same_as(const Edit& other) const {
  const auto* lora = dynamic_cast<const LoraEdit*>(&other);
  return lora != nullptr && !base_ && !lora->base_ && scale_ == lora->scale_ && left_.has_values_of(lora->left_) &&
         right_.has_values_of(lora->right_);
}

void LoraEdit::apply_to(StagedTile& staged, Range range, Outcome& outcome) const {
  // An adapter that brings its own base must send a whole tensor either way, and the kernel merges only one matrix.
  if (base_ || is_stacked_) return Edit::apply_to(staged, range, outcome);
  staged.add_product(left_, right_, scale_, [&outcome](const MergeTally& merged) {
    outcome.add({.cast = merged.cast, .erased = merged.erased});
  });
}

}  // namespace pt2kit
