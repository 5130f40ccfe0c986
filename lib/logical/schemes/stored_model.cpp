#include "lib/logical/schemes/stored_model.h"

#include <algorithm>
#include "formats/checkpoint/model_config.h"
#include "formats/io/json.h"
#include "formats/quantized/block_grid.h"
#include "formats/support/text.h"

namespace pt2kit {
namespace {

bool is_dtype_of_models(DType dtype) {
  return dtype == DType::bfloat16 || dtype == DType::float16 || dtype == DType::float32;
}

DType float_dtype_of(const std::vector<StoredModel::Item>& items, const SchemeClues& clues) {
  const StoredModel::Item* largest = nullptr;
  for (const StoredModel::Item& item : items) {
    if (is_dtype_of_models(item.dtype()) && leaf_name(item.name) == "weight" &&
        (largest == nullptr || item.count() > largest->count()))
      largest = &item;
  }
  if (largest != nullptr) return largest->dtype();
  const Json config = model_config_of(clues);
  for (const char* key : {"dtype", "torch_dtype"}) {
    const Json& name = member_or_null(config, key);
    const auto dtype = name.is_string() ? find_dtype(&DTypeInfo::name, to_text(name)) : std::nullopt;
    if (dtype && is_dtype_of_models(*dtype)) return *dtype;
  }
  return DType::bfloat16;
}

}  // namespace

StoredModel::StoredModel(const TensorSet& set, const std::string& model) {
  for (size_t index = 0; index < set.tensors.size(); ++index) {
    const NamedTensor& item = set.tensors[index];
    if (item.model == model && (item.unreadable.empty() || item.unreadable == kNoValues))
      items_.push_back({index, &item, item.bare_name()});
  }
  for (const Item& item : items_) by_name_.emplace(item.name, &item);
  if (const auto clues = set.clues.find(model); clues != set.clues.end()) clues_ = clues->second;
  if (!clues_.config.empty()) config_ = parse_json(clues_.config, "the quantization_config");
  if (!clues_.config.empty()) float_dtype_ = float_dtype_of(items_, clues_);
  if (!clues_.program) return;
  for (const auto& [name, weight] : clues_.program->weights) by_value_.emplace(weight.value, find(name));
  for (const Graph& graph : clues_.program->graphs) {
    for (const Node& node : graph.nodes) {
      nodes_.push_back(&node);
      for (const auto& [outer, inner] : forwarded_values(*clues_.program, node)) {
        if (const auto weight = by_value_.find(outer); weight != by_value_.end())
          by_value_.emplace(inner, weight->second);
      }
    }
  }
}

const StoredModel::Item* StoredModel::find(std::string_view name) const {
  const auto found = by_name_.find(name);
  return found == by_name_.end() ? nullptr : found->second;
}

const StoredModel::Item* StoredModel::behind(const Node& node, std::string_view argument) const {
  const Argument* given = argument_of(node, argument);
  const auto found = given != nullptr && given->values.size() == 1 ? by_value_.find(given->values[0]) : by_value_.end();
  return found == by_value_.end() ? nullptr : found->second;
}

std::vector<const StoredModel::Item*> StoredModel::starting_with(std::string_view prefix) const {
  std::vector<const Item*> found;
  for (auto at = by_name_.lower_bound(prefix); at != by_name_.end() && at->first.starts_with(prefix); ++at)
    found.push_back(at->second);
  return found;
}

std::string StoredModel::method() const {
  const Json& method = member_or_null(config_, "quant_method");
  return method.is_string() ? lower_case(to_text(method)) : "";
}

const Argument* argument_of(const Node& node, std::string_view name) {
  const auto found = std::ranges::find(node.inputs, name, &Argument::name);
  return found == node.inputs.end() ? nullptr : &*found;
}

Json literal_of(const Node& node, std::string_view name) {
  const Argument* argument = argument_of(node, name);
  if (argument == nullptr || argument->literal == nullptr || argument->literal->kind == "as_none") return {};
  return parse_json(argument->literal->text, node.target);
}

std::string name_in(std::string_view module, std::string_view leaf) {
  return fmt::format("{}{}{}", module, module.empty() ? "" : ".", leaf);
}

Shape block_in(const Shape& shape, int64_t rows, int64_t columns) {
  Shape block(shape.size(), 1);
  for (const auto& [axis, size] : {std::pair(shape.size() - 2, rows), std::pair(shape.size() - 1, columns)})
    block[axis] = size > 0 ? size : shape[axis];
  return block;
}

bool fits_blocks(const Shape& scales, const Shape& shape, const Shape& block) {
  const Shape counts = BlockGrid::counts_of(shape, block);
  if (scales.size() >= counts.size()) return scales == counts;
  Shape padded = scales;
  padded.resize(counts.size(), 1);
  return padded == counts;
}

std::string block_text(const Shape& shape, const Shape& block) {
  const Shape counts = BlockGrid::counts_of(shape, block);
  if (element_count(counts) == 1) return "per tensor";
  if (std::ranges::equal(shape, block, [](int64_t size, int64_t step) { return step == 1 || step >= size; }))
    return "per channel";
  if (element_count(block) == block.back()) return fmt::format("in groups of {}", block.back());
  return fmt::format("in blocks of {}x{}", block[block.size() - 2], block.back());
}

QuantizedWeight block_weight(std::string name, std::string_view family, const StoredModel::Item& codes,
                             const StoredModel::Item* scales, const StoredModel::Item* zero_points, const Shape& block,
                             Recipe recipe) {
  QuantizedWeight weight{
      .name = std::move(name),
      .scheme = fmt::format("{} {} {}", family, name_of(codes.dtype()), block_text(codes.shape(), block)),
      .shape = codes.shape(),
      .parts = {codes.as(QuantizedPart::Role::codes)},
      .codec = std::make_shared<BlockCodec>(
          BlockScheme::of(block, codes.dtype(), scales != nullptr ? scales->dtype() : DType::float32, recipe)),
      .recipe = std::string(name_of(recipe))};
  if (scales != nullptr) weight.parts.push_back(scales->as(QuantizedPart::Role::scales));
  if (zero_points != nullptr) weight.parts.push_back(zero_points->as(QuantizedPart::Role::zero_points));
  return weight;
}

QuantizedWeight unknown_weight(std::string name, std::string scheme,
                               const std::vector<const StoredModel::Item*>& parts) {
  QuantizedWeight weight{.name = std::move(name),
                         .scheme = std::move(scheme),
                         .shape = parts[0]->shape(),
                         .parts = {parts[0]->as(QuantizedPart::Role::codes)}};
  for (const StoredModel::Item* part : parts) {
    if (part != nullptr && part != parts[0]) weight.parts.push_back(part->as(QuantizedPart::Role::other));
  }
  return weight;
}

void add_activation_scales(const StoredModel& model, QuantizedWeight& weight) {
  const std::string_view module = parent_module(weight.name);
  for (const char* leaf : {"input_scale", "input_global_scale", "input_zero_point", "activation_scale", "output_scale",
                           "output_zero_point"}) {
    if (const StoredModel::Item* item = model.find(name_in(module, leaf))) weight.accessories.push_back(item->index);
  }
  // These are the scales of the attention's cache.
  for (const char* leaf : {"k_scale", "v_scale", "q_scale", "kv_scale"}) {
    for (const std::string_view owner : {module, parent_module(module)}) {
      if (const StoredModel::Item* item = model.find(name_in(owner, leaf))) weight.accessories.push_back(item->index);
    }
  }
  weight.is_calibrated = !weight.accessories.empty();
}

}  // namespace pt2kit
