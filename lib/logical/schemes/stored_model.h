#pragma once

#include <map>
#include <unordered_map>
#include "formats/quantized/block_codec.h"
#include "lib/logical/quantized_weight.h"

namespace pt2kit {

/// One model's tensors by their stored names, and whatever else says how they are quantized.
class StoredModel {
 public:
  struct Item {
    size_t index;  // The item's index in the set.
    const NamedTensor* stored;
    std::string name;

    DType dtype() const { return stored->tensor.dtype; }
    const Shape& shape() const { return stored->tensor.shape; }
    int64_t count() const { return stored->tensor.count(); }
    QuantizedPart as(QuantizedPart::Role role) const { return {role, index, stored->name, stored->tensor}; }
  };

  /// `set` must outlive this object.
  StoredModel(const TensorSet& set, const std::string& model);

  const std::vector<Item>& items() const { return items_; }
  /// The next lookups return null if they find nothing.
  const Item* find(std::string_view name) const;
  /// The weight that a node takes as this argument.
  const Item* behind(const Node& node, std::string_view argument) const;
  /// The items whose names begin with `prefix`.
  std::vector<const Item*> starting_with(std::string_view prefix) const;

  const SchemeClues& clues() const { return clues_; }
  /// The `quantization_config`, or null.
  const Json& config() const { return config_; }
  /// The library that the config names, or "".
  std::string method() const;
  /// The dtype of the float model: that of its largest tensor that was not quantized, or else its config's.
  DType float_dtype() const { return float_dtype_; }
  /// The nodes of every graph, in order.
  const std::vector<const Node*>& nodes() const { return nodes_; }

 private:
  std::vector<Item> items_;
  std::map<std::string_view, const Item*> by_name_;
  std::unordered_map<size_t, const Item*> by_value_;
  SchemeClues clues_;
  Json config_;
  DType float_dtype_ = DType::bfloat16;
  std::vector<const Node*> nodes_;
};

/// A node's argument of this name, or null.
const Argument* argument_of(const Node& node, std::string_view name);
/// An argument's value if it is written in the graph, or null.
Json literal_of(const Node& node, std::string_view name);

/// The full name "module.leaf", or "leaf" at the root.
std::string name_in(std::string_view module, std::string_view leaf);
/// A block of the last two dimensions. A size of 0 stands for a whole dimension.
Shape block_in(const Shape& shape, int64_t rows, int64_t columns);
/// Whether there is one scale for each block, in the same order.
bool fits_blocks(const Shape& scales, const Shape& shape, const Shape& block);

/// A block in words, such as "per channel".
std::string block_text(const Shape& shape, const Shape& block);

/// A weight whose codes are one byte each, with a scale for each block.
QuantizedWeight block_weight(std::string name, std::string_view family, const StoredModel::Item& codes,
                             const StoredModel::Item* scales, const StoredModel::Item* zero_points, const Shape& block,
                             Recipe recipe);
/// A weight in NVFP4 if it has a global scale, and else in MXFP4 or MXFP8. Nothing if the tensors fit none of those.
std::optional<QuantizedWeight> micro_weight(const StoredModel& model, const std::string& name,
                                            const StoredModel::Item& codes, const StoredModel::Item& scales,
                                            const StoredModel::Item* global_scale, Recipe recipe);
/// A weight that we can name, and neither read nor write as floats. The first part holds its codes.
QuantizedWeight unknown_weight(std::string name, std::string scheme,
                               const std::vector<const StoredModel::Item*>& parts);
/// Lists the scales of the activations of a weight's module, as transformers checkpoints name them.
void add_activation_scales(const StoredModel& model, QuantizedWeight& weight);

// Each scheme adds the weights that it recognizes. A weight is dropped if an earlier weight has its codes.
void find_torchao(const StoredModel& model, std::vector<QuantizedWeight>& found);
void find_pt2e(const StoredModel& model, std::vector<QuantizedWeight>& found);
void find_batched_tables(const StoredModel& model, std::vector<QuantizedWeight>& found);
void find_rowwise_tables(const StoredModel& model, std::vector<QuantizedWeight>& found);
void find_compressed_tensors(const StoredModel& model, std::vector<QuantizedWeight>& found);
void find_modelopt(const StoredModel& model, std::vector<QuantizedWeight>& found);
void find_block_fp8(const StoredModel& model, std::vector<QuantizedWeight>& found);
void find_unknown_schemes(const StoredModel& model, std::vector<QuantizedWeight>& found);

// The next two functions take a weight that `block_weight` made.
inline BlockScheme& block_scheme_of(QuantizedWeight& weight) { return static_cast<BlockCodec&>(*weight.codec).scheme; }
inline void add_study(QuantizedWeight& weight, const std::function<void(const QuantizedWeight&, BlockScheme&)>& study) {
  weight.studies.emplace_back(
      [study](const QuantizedWeight& whole, Codec& codec) { study(whole, static_cast<BlockCodec&>(codec).scheme); });
}

}  // namespace pt2kit
