#include <algorithm>
#include <cmath>
#include "formats/io/json.h"
#include "formats/support/fail.h"
#include "formats/support/text.h"
#include "formats/torch/subclass.h"
#include "lib/logical/scales.h"
#include "lib/logical/schemes/stored_model.h"

namespace pt2kit {
namespace {

using Item = StoredModel::Item;

/// The block that each scale covers. Nothing unless each dimension of the scales divides that of the codes.
std::optional<Shape> block_between(const Item& codes, const Item& scales) {
  if (codes.shape().size() < 2 || codes.count() == 0 || scales.count() == 0) return std::nullopt;
  if (scales.count() == 1) return codes.shape();
  if (scales.shape().size() != codes.shape().size()) return std::nullopt;
  Shape block;
  for (size_t axis = 0; axis < codes.shape().size(); ++axis) {
    if (codes.shape()[axis] % scales.shape()[axis] != 0) return std::nullopt;
    block.push_back(codes.shape()[axis] / scales.shape()[axis]);
  }
  return block;
}

/// torchao works out a scale in the weight's dtype, and only then widens it.
DType narrowest_dtype_of(const Tensor& scales) {
  const std::vector<double> numbers = numbers_of(scales, kCodedElements);
  for (const DType dtype : {DType::bfloat16, DType::float16}) {
    if (!numbers.empty() &&
        std::ranges::all_of(numbers, [&](double scale) { return rounded(static_cast<float>(scale), dtype) == scale; }))
      return dtype;
  }
  return DType::float32;
}

/// The largest value of each block lies at an end of the range, so the codes show that range.
void study_range(const QuantizedWeight& weight, BlockScheme& scheme) {
  const Tensor& codes = weight.parts[0].values;
  double peak = 0;
  for (const double code : numbers_of(codes, kChunkElements)) peak = std::max(peak, std::abs(code));
  const bool saw_whole_block =
      codes.count() <= kChunkElements || row_length_of(codes.shape) <= kChunkElements / scheme.block[0];
  if (peak == 0 || peak > 64 || !saw_whole_block) return;
  if (peak < 63)
    refuse("its codes reach only {}, so torchao gave them fewer than 8 bits, which pt2kit does not do", peak);
  std::tie(scheme.low, scheme.high) = std::pair(-64.0F, 63.0F);
}

/// `dtype` is the weight's, if it is known.
std::optional<QuantizedWeight> torchao_weight(const std::string& name, const Item& codes, const Item* scales,
                                              const Item* zeros, std::optional<DType> dtype) {
  const bool is_int8 = codes.dtype() == DType::int8;
  if (!is_narrow(codes.dtype()) || (!is_int8 && !is_floating(codes.dtype())) || scales == nullptr ||
      scales->dtype() != DType::float32 ||
      (zeros != nullptr && (!is_int8 || zeros->dtype() != DType::int8 || zeros->shape() != scales->shape())))
    return std::nullopt;
  const std::optional<Shape> block = block_between(codes, *scales);
  if (!block) return std::nullopt;
  QuantizedWeight found = block_weight(name, "torchao", codes, scales, zeros, *block, Recipe::torchao);
  add_study(found, [dtype](const QuantizedWeight& weight, BlockScheme& scheme) {
    scheme.input = scheme.working = dtype ? *dtype : narrowest_dtype_of(weight.parts[1].values);
    const QuantizedPart* zero_points = weight.part(QuantizedPart::Role::zero_points);
    if (zero_points != nullptr && std::ranges::any_of(numbers_of(zero_points->values, kChunkElements), std::identity()))
      scheme.fixed_zero.reset();
  });
  return found;
}

void find_subclass(const StoredModel& model, const std::string& name, const Json& description,
                   std::vector<QuantizedWeight>& found) {
  const auto attribute = [&](std::string_view key) { return model.find(torchao_part_name(name, key)); };
  const Item* codes = attribute("qdata");
  const Json& type = member_or_null(description, "_type");
  if (codes == nullptr || !type.is_string()) return;
  const Json& data = member_or_null(description, "_data");
  const Json& dtype = member_or_null(member_or_null(data, "dtype"), "_data");
  // A tensor with a scale for its inputs holds the weights divided by that scale.
  const bool is_plain = is_word_of("Int8Tensor Float8Tensor", to_text(type)) && attribute("act_pre_scale") == nullptr;
  std::optional<QuantizedWeight> weight =
      !is_plain ? std::nullopt
                : torchao_weight(name, *codes, attribute("scale"), attribute("zero_point"),
                                 dtype.is_string() ? find_dtype(&DTypeInfo::name, to_text(dtype)) : std::nullopt);
  if (!weight) {
    std::vector<const Item*> parts = model.starting_with(torchao_part_name(name, ""));
    parts.insert(parts.begin(), codes);
    return found.push_back(unknown_weight(name, "torchao " + to_text(type), parts));
  }
  auto& scheme = block_scheme_of(*weight);
  if (member_or_null(data, "reduce_range") == true) std::tie(scheme.low, scheme.high) = std::pair(-64.0F, 63.0F);
  for (const Item* item : model.starting_with(torchao_part_name(name, "act_")))
    weight->accessories.push_back(item->index);
  weight->is_calibrated = !weight->accessories.empty();
  found.push_back(std::move(*weight));
}

/// The dtype of the last floats that each module makes. A layer answers in its weight's dtype.
std::map<std::string_view, DType> result_dtypes(const StoredModel& model) {
  std::map<std::string_view, size_t> last;
  for (const Node* node : model.nodes()) {
    if (node->outputs.size() == 1 && node->outputs[0].values.size() == 1)
      last[node->module] = node->outputs[0].values[0];
  }
  std::map<std::string_view, DType> dtypes;
  for (const auto& [module, value] : last) {
    const DType dtype = model.clues().program->meta_of(value).dtype;
    if (is_floating(dtype) && !is_narrow(dtype)) dtypes.emplace(module, dtype);
  }
  return dtypes;
}

/// `codes` is MODULE.parametrizations.LEAF.original0, and the subclass's other tensors follow it in their order.
QuantizedWeight decomposed_weight(const StoredModel& model, const Item& codes,
                                  const std::map<std::string_view, DType>& dtypes) {
  const std::string_view owner = parent_module(codes.name);
  const std::string_view module = parent_module(parent_module(owner));
  const std::string name = name_in(module, leaf_name(owner));
  const std::vector<const Item*> parts = model.starting_with(name_in(owner, "original"));
  const bool is_int8 = codes.dtype() == DType::int8;
  const bool is_static = is_int8 && parts.size() == 5 && !is_floating(parts[4]->dtype());
  std::optional<QuantizedWeight> weight;
  if (is_static || parts.size() == (is_int8 ? 3 : 2))
    weight = torchao_weight(name, codes, parts[1], is_int8 ? parts[2] : nullptr,
                            dtypes.contains(module) ? std::optional(dtypes.at(module)) : std::nullopt);
  if (!weight) return unknown_weight(name, "a tensor subclass of " + counted(parts.size(), "part"), parts);
  if (is_static) weight->accessories = {parts[3]->index, parts[4]->index};
  weight->is_calibrated = is_static;
  if (is_int8) add_study(*weight, study_range);
  return *weight;
}

}  // namespace

void find_torchao(const StoredModel& model, std::vector<QuantizedWeight>& found) {
  for (const auto& [name, description] : model.clues().subclasses)
    find_subclass(model, name, Json::parse(description, nullptr, false), found);
  std::optional<std::map<std::string_view, DType>> dtypes;
  for (const Item& item : model.items()) {
    if (!is_narrow(item.dtype()) || leaf_name(item.name) != "original0" ||
        leaf_name(parent_module(parent_module(item.name))) != "parametrizations")
      continue;
    if (!dtypes) dtypes = result_dtypes(model);
    found.push_back(decomposed_weight(model, item, *dtypes));
  }
}

}  // namespace pt2kit
