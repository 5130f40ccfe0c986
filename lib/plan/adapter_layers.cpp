#include "lib/plan/adapter_layers.h"

#include <algorithm>
#include <vector>
#include "formats/checkpoint/model_config.h"
#include "formats/support/text.h"
#include "formats/transformers/model_class.h"

namespace pt2kit {
namespace {

/// GPT-2 and its relatives are the models that use transformers' Conv1D, and their fused attention shows it.
bool is_conv1d_attention(const Weight& weight) {
  const Shape& shape = weight.meta.layout.shape;
  return leaf_name(parent_module(weight.name)) == "c_attn" && shape.size() == 2 && shape[1] == 3 * shape[0];
}

}  // namespace

AdapterLayers::AdapterLayers(const MatchedSource& adapter, const LogicalWeights& logical)
    : logical_(logical), config_says_transposed_(adapter.file.lora && adapter.file.lora->fan_in_fan_out) {
  for (const auto& [id, match] : adapter.matches) {
    const LoraPair* pair = match.item->pair;
    const Shape& shape = logical.target().at(id).meta.layout.shape;
    const bool is_of_experts = pair != nullptr && pair->is_stacked() && pair->stack != LoraPair::Stack::as_given;
    if (is_of_experts && shape.size() == 3 && shape[1] != shape[2])
      are_experts_transposed_ = shape != pair->product_shape();
    if (pair == nullptr || pair->is_embedding || pair->is_stacked() || shape.size() != 2 || shape[0] == shape[1])
      continue;
    if ((shape[0] != pair->b.shape[0]) != config_says_transposed_) contradiction_ = pair->name;
  }
  for (const Model& model : logical.target().models)
    has_conv1d_layers_ |= std::ranges::any_of(model.weights, is_conv1d_attention);
}

bool AdapterLayers::are_square_experts_transposed(const LoraPair& pair, WeightId id) const {
  if (pair.stack == LoraPair::Stack::as_given) return false;
  if (are_experts_transposed_) return *are_experts_transposed_;
  const ModelClass model(model_config_of(logical_.target().models[id.model].clues));
  if (pair.stack != LoraPair::Stack::as_class_says || !model.is_known()) refuse("{}", kSquareExperts);
  return model.has_transposed_experts();
}

bool AdapterLayers::is_square_transposed(const LoraPair& pair, WeightId id) const {
  const Weight& weight = logical_.target().at(id);
  const Shape& shape = weight.meta.layout.shape;
  if (pair.is_stacked()) return shape.size() == 3 && shape[1] == shape[2] && are_square_experts_transposed(pair, id);
  if (pair.is_embedding || shape.size() != 2 || shape[0] != shape[1]) return false;
  if (const Orientation found = logical_.orientation_of(id);
      found == Orientation::inputs_by_outputs || found == Orientation::outputs_by_inputs)
    return found == Orientation::inputs_by_outputs;
  if (has_conv1d_layers_) {
    const bool is_conv1d = is_word_of("c_attn c_proj c_fc q_attn", leaf_name(parent_module(weight.name)));
    if (is_conv1d || !config_says_transposed_) return is_conv1d;
    refuse(
        "it is square, and fan_in_fan_out is true though this is no Conv1D of the model; merge the adapter with PEFT");
  }
  if (!contradiction_.empty()) {
    refuse(
        "it is square, so only fan_in_fan_out says which way round it is, and that is wrong for {}; merge the adapter "
        "with PEFT",
        printable(contradiction_));
  }
  return config_says_transposed_;
}

}  // namespace pt2kit
