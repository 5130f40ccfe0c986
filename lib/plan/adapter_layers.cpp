#include "lib/plan/adapter_layers.h"

#include <algorithm>
#include <vector>
#include "formats/support/text.h"

namespace pt2kit {
namespace {

/// GPT-2 and its relatives are the models that use transformers' Conv1D, and their fused attention shows it.
bool is_conv1d_attention(const Weight& weight) {
  const Shape& shape = weight.meta.layout.shape;
  return leaf_name(parent_module(weight.name)) == "c_attn" && shape.size() == 2 && shape[1] == 3 * shape[0];
}

}  // namespace

AdapterLayers::AdapterLayers(const LoraAdapter& adapter, const LogicalWeights& logical, const NameMatcher& matcher)
    : logical_(logical), config_says_transposed_(adapter.fan_in_fan_out) {
  std::vector<std::string> names;
  for (const LoraPair& pair : adapter.pairs) names.push_back(pair.name);
  const std::vector<NameMatch> matches = matcher.match_quietly(names);
  for (size_t i = 0; i < matches.size(); ++i) {
    const auto& id = matches[i].id;
    if (!id || adapter.pairs[i].is_embedding) continue;
    const Shape& shape = logical.target().at(*id).meta.layout.shape;
    if (shape.size() != 2 || shape[0] == shape[1]) continue;
    if ((shape[0] != adapter.pairs[i].b.shape[0]) != config_says_transposed_) contradiction_ = names[i];
  }
  for (const Model& model : logical.target().models)
    has_conv1d_layers_ |= std::ranges::any_of(model.weights, is_conv1d_attention);
}

bool AdapterLayers::is_square_transposed(const LoraPair& pair, WeightId id) const {
  const Weight& weight = logical_.target().at(id);
  const Shape& shape = weight.meta.layout.shape;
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
