#include "lib/plan/source_edits.h"

#include "lib/edit/lora_edit.h"
#include "lib/edit/packed_edit.h"
#include "lib/edit/replace_edit.h"
#include "lib/edit/scatter_edit.h"

namespace pt2kit {

SourceEdits::SourceEdits(const MatchedSource& source, const LogicalWeights& logical)
    : source_(source), rules_(logical, source.scales ? &*source.scales : nullptr) {
  if (source.file.lora) layers_.emplace(source, logical);
}

std::shared_ptr<const Edit> SourceEdits::edit_for(const SourceItem& item, WeightId id) const {
  if (item.form == Form::packed) return packed_edit(*item.packed, id);
  if (item.form == Form::lora) {
    rules_.check_cast_to(id, DType::float32);
    return lora_edit(*item.pair, id, rules_.meta_of(id).dtype);
  }
  if (item.form != Form::whole) return scatter_edit(item, id);
  return std::make_shared<ReplaceEdit>(rules_.reader_for(id, *item.values, rules_.meta_of(id).layout.shape));
}

std::shared_ptr<const Edit> SourceEdits::exact_sum_for(const LoraPair& pair, WeightId id) const {
  return lora_edit(pair, id, DType::float32);
}

std::shared_ptr<const Edit> SourceEdits::scatter_edit(const SourceItem& item, WeightId id) const {
  const Shape& shape = rules_.meta_of(id).layout.shape;
  const Tensor& ids = item.ids->tensor;
  if (!item.ids->unreadable.empty() || ids.shape.size() != 1 ||
      (ids.dtype != DType::int32 && ids.dtype != DType::int64))
    refuse("{} must be a vector of int32 or int64, not {} {}", item.ids->name, name_of(ids.dtype),
           shape_text(ids.shape));
  const bool by_rows = item.form == Form::rows;
  if (by_rows && shape.empty()) refuse("it is a scalar, which has no rows");
  Shape expected = by_rows ? shape : Shape(1);
  expected[0] = ids.count();
  ValueReader reader = rules_.reader_for(id, *item.values, expected);
  return std::make_shared<ScatterEdit>(ids, by_rows ? shape[0] : element_count(shape),
                                       by_rows ? row_length_of(shape) : 1, std::move(reader));
}

std::shared_ptr<const Edit> SourceEdits::packed_edit(const PackedTensor& tensor, WeightId id) const {
  const TensorMeta& meta = rules_.meta_of(id);
  if (meta.dtype != tensor.dtype || meta.layout.shape != tensor.shape)
    fail_wrong_base("it is {} {}, but the delta was made for {} {}", meta.dtype_name(), shape_text(meta.layout.shape),
                    name_of(tensor.dtype), shape_text(tensor.shape));
  return std::make_shared<PackedEdit>(source_.file.packed, tensor);
}

std::shared_ptr<const Edit> SourceEdits::lora_edit(const LoraPair& pair, WeightId id, DType dtype) const {
  const bool is_transposed = layers_ && layers_->is_square_transposed(pair, id);
  return std::make_shared<LoraEdit>(pair, is_transposed, dtype, rules_.meta_of(id).layout.shape);
}

}  // namespace pt2kit
