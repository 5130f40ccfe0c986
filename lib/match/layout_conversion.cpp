#include "lib/match/layout_conversion.h"

#include <algorithm>

#include "formats/tensor/views.h"

namespace pt2kit {
namespace {

void require_rank(const Tensor& tensor, size_t least) {
  if (tensor.shape.size() < least)
    refuse("a tensor of the shape {} cannot be converted as transformers would", shape_text(tensor.shape));
}

/// One of some equal parts along an axis.
Tensor share_of(const Tensor& tensor, size_t axis, size_t index, size_t count) {
  require_rank(tensor, axis + 1);
  const int64_t size = tensor.shape[axis] / static_cast<int64_t>(count);
  if (size * static_cast<int64_t>(count) != tensor.shape[axis])
    refuse("a tensor of the shape {} has no {} equal parts", shape_text(tensor.shape), count);
  return narrowed(tensor, axis, {size * static_cast<int64_t>(index), size});
}

Tensor expert_of(const Tensor& stack, int64_t expert) {
  require_rank(stack, 1);
  if (expert >= stack.shape[0]) refuse("the source has only {} experts", stack.shape[0]);
  return selected(stack, 0, expert);
}

Tensor joined_tensors(const std::vector<Tensor>& parts) {
  if (!std::ranges::all_of(parts, [&](const Tensor& part) { return can_concatenate(parts[0], part, 0); }))
    refuse("its parts in the source differ in dtype or shape");
  return concatenated(parts, 0);
}

Tensor turned(const Tensor& tensor, size_t axis) {
  require_rank(tensor, axis + 2);
  return transposed(tensor, axis, axis + 1);
}

/// The items of a stack, by expert and then by part. An entry is null if the source lacks that part.
std::vector<const SourceItem*> stack_order(LoadedItems items, const Shape& shape) {
  const int64_t experts = shape.empty() ? 0 : shape[0];
  const size_t parts = items[0].loaded->parts;
  std::vector<const SourceItem*> order(static_cast<size_t>(experts) * parts);
  for (const auto& [item, loaded, chunk] : items) {
    if (loaded->expert >= experts) refuse("it has {} experts, and the source has {}", experts, item->name);
    const SourceItem*& slot = order[static_cast<size_t>(loaded->expert) * parts + loaded->part];
    if (slot != nullptr) refuse("both {} and {} would fill it", slot->name, item->name);
    slot = item;
  }
  return order;
}

[[noreturn]] void refuse_missing_parts() {
  refuse("it is fused from several tensors, and the source gives only some of them");
}

/// One tensor as the loaded model has it. `shape` is that tensor's, and is needed only for a stack.
Tensor loaded_tensor(LoadedItems items, const Shape& shape) {
  if (items.empty()) refuse_missing_parts();
  const auto& [first, loaded, chunk] = items[0];
  const Tensor& values = first->values->tensor;
  if (loaded->layout == LoadedLayout::chunked) return share_of(values, 0, chunk, loaded->names.size());
  if (loaded->layout != LoadedLayout::stacked)
    return loaded->layout == LoadedLayout::transposed ? turned(values, 0) : values;
  std::vector<Tensor> experts;
  std::vector<Tensor> parts;
  for (const SourceItem* item : stack_order(items, shape)) {
    if (item == nullptr) refuse_missing_parts();
    parts.push_back(item->values->tensor);
    if (parts.size() < loaded->parts) continue;
    experts.push_back(unsqueezed(parts.size() == 1 ? parts[0] : joined_tensors(parts), 0));
    parts.clear();
  }
  return joined_tensors(experts);
}

Tensor tensor_in_layout(const LoadedName& weight, const Shape& shape, std::span<const LoadedItems> items) {
  std::vector<Tensor> tensors;
  for (const LoadedItems one : items) tensors.push_back(loaded_tensor(one, shape));
  if (weight.layout == LoadedLayout::chunked) return joined_tensors(tensors);
  if (weight.layout == LoadedLayout::transposed) return turned(tensors[0], 0);
  if (weight.layout == LoadedLayout::stacked) {
    const Tensor expert = expert_of(tensors[0], weight.expert);
    return weight.parts == 1 ? expert : share_of(expert, 0, weight.part, weight.parts);
  }
  const bool may_turn =
      weight.layout == LoadedLayout::transposed_to_fit || items[0][0].loaded->layout == LoadedLayout::transposed_to_fit;
  return may_turn && tensors[0].shape != shape && tensors[0].shape.size() == 3 ? turned(tensors[0], 1) : tensors[0];
}

/// A stack with a matrix for each of some pairs. A matrix that has no pair takes zeros.
LoraPair stacked_pairs(const std::vector<const SourceItem*>& items) {
  const LoraPair& first = *(*std::ranges::find_if(items, [](const SourceItem* item) { return item != nullptr; }))->pair;
  std::vector<Tensor> a;
  std::vector<Tensor> b;
  for (const SourceItem* item : items) {
    const LoraPair& pair = item != nullptr ? *item->pair : first;
    if (pair.scale != first.scale || pair.a.shape != first.a.shape || pair.a.shape.size() != 2)
      refuse("it is fused from layers whose adapters differ in rank or scale; merge the adapter with PEFT");
    a.push_back(unsqueezed(pair.a, 0));
    b.push_back(unsqueezed(item != nullptr ? pair.b : zeros(pair.b.dtype, pair.b.shape), 0));
  }
  return {.name = first.name,
          .a = joined_tensors(a),
          .b = joined_tensors(b),
          .scale = first.scale,
          .stack = LoraPair::Stack::as_given};
}

/// The factors of one part of one expert, which is stored as outputs by inputs.
LoraPair expert_pair(LoraPair pair, const LoadedName& weight, const Shape& shape) {
  if (!pair.is_stacked() || shape.size() != 2) refuse("the adapter's factors for it are not those of experts");
  pair.a = expert_of(pair.a, weight.expert);
  pair.b = expert_of(pair.b, weight.expert);
  const int64_t outputs = shape[0] * static_cast<int64_t>(weight.parts);
  if (outputs == shape[1] && pair.stack == LoraPair::Stack::unknown) refuse("{}", kSquareExperts);
  if (pair.b.shape[0] != outputs) std::tie(pair.a, pair.b) = std::pair(turned(pair.b, 0), turned(pair.a, 0));
  pair.b = share_of(pair.b, 0, weight.part, weight.parts);
  pair.stack = LoraPair::Stack::none;
  return pair;
}

LoraPair pair_in_layout(const LoadedName& weight, const Shape& shape, std::span<const LoadedItems> items) {
  if (weight.layout == LoadedLayout::chunked) {
    std::vector<const SourceItem*> chunks;
    for (const LoadedItems one : items) chunks.push_back(one.empty() ? nullptr : one[0].item);
    return stacked_pairs(chunks);
  }
  const auto& [first, loaded, chunk] = items[0][0];
  LoraPair pair = *first->pair;
  if (weight.layout == LoadedLayout::stacked) return expert_pair(pair, weight, shape);
  if (loaded->layout == LoadedLayout::stacked) return stacked_pairs(stack_order(items[0], shape));
  if (loaded->layout != LoadedLayout::chunked)
    refuse("it is stored transposed, and an adapter is not converted for that");
  pair.b = share_of(pair.b, 0, chunk, loaded->names.size());
  return pair;
}

}  // namespace

SourceItem item_in_layout(const LoadedName& weight, const Shape& shape, std::span<const LoadedItems> items,
                          ConvertedValues& values) {
  std::vector<const SourceItem*> given;
  for (const LoadedItems one : items) std::ranges::transform(one, std::back_inserter(given), &LoadedItem::item);
  const SourceItem& first = *given.at(0);
  std::vector<std::string> stored_as;
  for (const SourceItem* item : given) {
    if (item->form != first.form || (item->form != Form::whole && item->form != Form::lora))
      refuse(
          "{} is for another layout of the model, and only whole tensors and adapters are converted; 'pt2 make-delta "
          "--like TARGET' makes a delta for this one",
          item->name);
    if (item->form == Form::lora && item->pair->base)
      refuse("{} comes with its own base, which is not converted; merge the adapter with PEFT", item->name);
    if (item->form == Form::lora) continue;
    if (!item->values->unreadable.empty()) refuse("its source {} is {}", item->name, item->values->unreadable);
    if (item->values->stored_as.empty()) stored_as.push_back(item->values->name);
    std::ranges::copy(item->values->stored_as, std::back_inserter(stored_as));
  }
  if (first.form == Form::lora) return lora_item(values.pairs.emplace_back(pair_in_layout(weight, shape, items)));
  return whole_item(values.tensors.emplace_back(NamedTensor{.name = first.name,
                                                            .tensor = tensor_in_layout(weight, shape, items),
                                                            .stored_as = std::move(stored_as),
                                                            .model = first.values->model}));
}

}  // namespace pt2kit
