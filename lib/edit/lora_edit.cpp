#include "lib/edit/lora_edit.h"

#include "formats/io/buffer.h"
#include "formats/numeric/cast.h"
#include "formats/numeric/low_rank.h"
#include "formats/support/fail.h"
#include "lib/edit/staged_tile.h"

namespace pt2kit {

LoraEdit::LoraEdit(const LoraPair& pair, bool is_square_transposed, DType dtype, const Shape& shape)
    : left_(pair.b), right_(pair.a), base_(pair.base), scale_(pair.scale), dtype_(dtype) {
  if (!is_floating(dtype) || dtype == DType::float64)
    refuse("it is {}, and a LoRA is merged only into floats of up to 32 bits", name_of(dtype));
  Shape product = pair.a.shape;
  product[0] = pair.b.shape[0];
  const bool fits_transposed =
      product.size() == 2 && pair.b.shape.size() == 2 && shape == Shape{product[1], product[0]};
  if (fits_transposed && (pair.is_embedding || is_square_transposed || shape != product)) {
    left_ = pair.a.permuted({1, 0});
    right_ = pair.b.permuted({1, 0});
  } else if (shape != product || pair.is_embedding) {
    refuse("expected shape {}, but the LoRA's B {} and A {} do not give it", shape_text(shape),
           shape_text(pair.b.shape), shape_text(pair.a.shape));
  }
  if (base_ && base_->shape != shape)
    refuse("expected shape {}, found {}", shape_text(shape), shape_text(base_->shape));
}

void LoraEdit::apply(Range range, std::byte* values, EditTally& tally) const {
  LowRankMerge merge = low_rank_merge(right_, scale_, range);
  const Range factors = left_factors(merge, range);
  const Buffer left(bytes_of(factors.count, DType::float32));
  const Buffer right(bytes_of(right_.count(), DType::float32));
  const Buffer base(base_ ? bytes_of(range.count, DType::float32) : 0);
  CastTally ignored;
  read_as(left_, factors, DType::float32, left.data(), ignored);
  read_as(right_, {0, right_.count()}, DType::float32, right.data(), ignored);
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
  // An adapter that brings its own base must send a whole tensor either way.
  if (base_) return Edit::apply_to(staged, range, outcome);
  staged.add_product(left_, right_, scale_, [&outcome](const MergeTally& merged) {
    outcome.add({.cast = merged.cast, .erased = merged.erased});
  });
}

}  // namespace pt2kit
