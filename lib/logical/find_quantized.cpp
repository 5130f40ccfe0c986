#include "lib/logical/find_quantized.h"

#include <algorithm>
#include "formats/support/text.h"
#include "lib/logical/scales.h"
#include "lib/logical/schemes/stored_model.h"

namespace pt2kit {
namespace {

void add_quantized(const TensorSet& set, const std::string& name, QuantizedWeights& weights) {
  const StoredModel model(set, name);
  std::vector<QuantizedWeight> found;
  for (const auto find : {find_torchao, find_pt2e, find_batched_tables, find_rowwise_tables, find_compressed_tensors,
                          find_modelopt, find_block_fp8, find_unknown_schemes})
    find(model, found);
  std::set<size_t> taken;
  for (QuantizedWeight& weight : found) {
    if (!taken.insert(weight.parts[0].index).second && !weight.parts[0].window) continue;
    const auto is_missing = [](const QuantizedPart& part) {
      return part.role != QuantizedPart::Role::floats && part.values.pieces.empty();
    };
    if (weight.is_known() && std::ranges::none_of(weight.parts, is_missing))
      weight.values = weight.decode(weight.stored_codes());
    weight.model = name;
    weights.push_back(std::make_shared<const QuantizedWeight>(std::move(weight)));
  }
}

NamedTensor as_one_tensor(const std::shared_ptr<const QuantizedWeight>& weight) {
  return {.name = label_in_set(*weight),
          .tensor = weight->values.value_or(Tensor{DType::float32, weight->shape, {}}),
          .unreadable = !weight->is_known() ? unknown_scheme_text(*weight)
                        : weight->values    ? ""
                                            : std::string(kNoValues),
          .model = weight->model,
          .quantized = weight};
}

}  // namespace

QuantizedWeights find_quantized(const TensorSet& set) {
  std::set<std::string> models;
  for (const NamedTensor& item : set.tensors) {
    if (could_be_codes(item.tensor.dtype)) models.insert(item.model);
  }
  QuantizedWeights weights;
  for (const std::string& model : models) add_quantized(set, model, weights);
  return weights;
}

QuantizedWeights find_quantized(const Target& target, size_t model) {
  const auto& weights = target.models[model].weights;
  if (std::ranges::none_of(
          weights, [](const Weight& weight) { return weight.is_tensor() && could_be_codes(weight.meta.dtype); }))
    return {};
  return find_quantized(target.tensors(target.models[model].name));
}

std::string label_in_set(const QuantizedWeight& weight) {
  const std::string prefix = weight.model + ":";
  return !weight.model.empty() && weight.parts[0].name.starts_with(prefix) ? prefix + weight.name : weight.name;
}

std::string unknown_scheme_text(const QuantizedWeight& weight) {
  std::vector<std::string> names;
  for (const QuantizedPart& part : weight.parts) names.push_back(part.name);
  return fmt::format("quantized in a way that pt2kit does not know ({}), as {}", weight.scheme,
                     first_few(std::move(names)));
}

TensorSet dequantized(TensorSet set, const QuantizedWeights& weights,
                      const std::function<bool(const QuantizedWeight&)>& is_chosen) {
  std::set<size_t> chosen_codes;
  for (const auto& weight : weights) {
    if (is_chosen(*weight)) chosen_codes.insert(weight->parts[0].index);
  }
  if (chosen_codes.empty()) return set;
  std::multimap<size_t, NamedTensor> wholes;
  std::set<size_t> parts;
  NameSet names;
  for (const auto& weight : weights) {
    if (!chosen_codes.contains(weight->parts[0].index)) continue;
    if (names.insert(label_in_set(*weight)).second) wholes.emplace(weight->parts[0].index, as_one_tensor(weight));
    for (const QuantizedPart& part : weight->parts) parts.insert(part.index);
    for (const size_t index : weight->accessories) set.tensors[index].accessory_of = weight->scheme;
  }
  std::vector<NamedTensor> stored = std::exchange(set.tensors, {});
  for (size_t index = 0; index < stored.size(); ++index) {
    for (auto [whole, end] = wholes.equal_range(index); whole != end; ++whole)
      set.tensors.push_back(std::move(whole->second));
    if (!parts.contains(index)) set.tensors.push_back(std::move(stored[index]));
  }
  return set;
}

}  // namespace pt2kit
