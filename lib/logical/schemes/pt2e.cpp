#include <algorithm>
#include <cmath>
#include "formats/io/json.h"
#include "formats/pt2/graph/operators.h"
#include "formats/support/fail.h"
#include "formats/support/text.h"
#include "lib/logical/scales.h"
#include "lib/logical/schemes/stored_model.h"

namespace pt2kit {
namespace {

using Item = StoredModel::Item;

/// The nodes that dequantize one stored tensor, and the first that applies the result.
struct Dequantized {
  const Item* codes = nullptr;
  std::vector<const Node*> nodes = {};
  const Node* consumer = nullptr;
};

std::vector<Dequantized> trace_dequantized(const StoredModel& model) {
  std::vector<Dequantized> all;
  std::map<const Item*, size_t> by_codes;
  std::unordered_map<size_t, size_t> by_value;
  Operators operators;
  for (const Node* node : model.nodes()) {
    const Item* codes =
        node->target.starts_with("quantized_decomposed.dequantize_") ? model.behind(*node, "input") : nullptr;
    std::optional<size_t> passed;
    if (codes != nullptr) {
      passed = by_codes.emplace(codes, all.size()).first->second;
      if (passed == all.size()) all.push_back({codes});
      all[*passed].nodes.push_back(node);
    }
    for (const size_t value : all.empty() ? std::vector<size_t>() : values_in(node->inputs)) {
      const auto origin = by_value.find(value);
      const Role role = operators.of(*node).role;
      if (origin == by_value.end() || role == Role::describes) continue;
      if (role == Role::views || role == Role::copies) {
        passed = origin->second;
      } else if (all[origin->second].consumer == nullptr) {
        all[origin->second].consumer = node;
      }
    }
    if (!passed) continue;
    for (const size_t value : values_in(node->outputs)) by_value.emplace(value, *passed);
  }
  return all;
}

/// The float tensor in the consumer's module that has the weight's shape. Null unless just one tensor could be meant.
const Item* leftover_of(const StoredModel& model, const Dequantized& weight) {
  const std::string_view module = weight.consumer->module;
  std::vector<const Item*> fitting = model.starting_with(name_in(module, ""));
  std::erase_if(fitting, [&](const Item* item) {
    return !is_floating(item->dtype()) || is_narrow(item->dtype()) || item->shape() != weight.codes->shape();
  });
  if (fitting.size() > 1) std::erase_if(fitting, [&](const Item* item) { return parent_module(item->name) != module; });
  return fitting.size() == 1 ? fitting[0] : nullptr;
}

/// PT2E also folds what a layer does to its weight, such as a factor or a transpose. The codes are then of other
/// floats.
void check_made_from_leftover(const QuantizedWeight& weight, const std::vector<double>& scales) {
  constexpr double kMostLevels = 3;  // Each adapter that was merged may have added half the distance between two codes.
  const QuantizedPart* leftover = weight.part(QuantizedPart::Role::floats);
  if (leftover == nullptr || !weight.values) return;
  const double tolerance = kMostLevels * std::ranges::max(scales);
  const auto is_near = [&](double exact, double decoded) { return std::abs(exact - decoded) <= tolerance; };
  const std::vector<double> floats = numbers_of(leftover->values, kChunkElements);
  if (!std::ranges::equal(floats, numbers_of(*weight.values, std::ssize(floats)), is_near))
    refuse("{} does not hold its values, so PT2E may have folded more into that; quantize the new model with PT2E",
           weight.parts[0].name);
}

/// A symmetric observer gives every block the middle of the range. Both quantizers that torchao ships keep scales
/// above 2^-12, and an observer by itself does not.
void study_observer(const QuantizedWeight& weight, BlockScheme& scheme) {
  constexpr float kUsualLeast = 0x1p-12F;
  const Codes stored = weight.stored_codes();
  const std::vector<double> zeros = numbers_of(stored.zero_points.value_or(Tensor()));
  // For uint8 the middle is rounded down if the range was given, and up if the range is the dtype's.
  const float below = std::floor((scheme.low + scheme.high) / 2);
  const float middle = scheme.codes == DType::int8 ? 0 : !zeros.empty() && zeros[0] == below ? below : below + 1;
  scheme.fixed_zero = std::ranges::count(zeros, middle) == std::ssize(zeros) ? std::optional(middle) : std::nullopt;
  const std::vector<double> scales = numbers_of(stored.scales.value_or(Tensor()));
  check_made_from_leftover(weight, scales);
  if (std::ranges::all_of(scales, [](double scale) { return scale >= kUsualLeast; })) scheme.least_scale = kUsualLeast;
}

std::optional<QuantizedWeight> per_channel(const StoredModel& model, const std::string& name, const Item& codes,
                                           const Node& node) {
  const Item* scales = model.behind(node, "scales");
  const Item* zeros = model.behind(node, "zero_points");
  const Json given = literal_of(node, "axis");
  const int64_t rank = std::ssize(codes.shape());
  if (scales == nullptr || !is_floating(scales->dtype()) || !given.is_number_integer() || given < -rank ||
      given >= rank)
    return std::nullopt;
  const auto axis = static_cast<size_t>((to_integer(given) + rank) % rank);
  if (scales->count() != codes.shape()[axis] || (zeros != nullptr && zeros->count() != scales->count()))
    return std::nullopt;
  Shape block = codes.shape();
  block[axis] = 1;
  return block_weight(name, "PT2E", codes, scales, zeros, block, Recipe::torchao);
}

std::optional<QuantizedWeight> per_tensor(const std::string& name, const Dequantized& traced) {
  const Json scale = literal_of(*traced.nodes[0], "scale");
  const Json zero = literal_of(*traced.nodes[0], "zero_point");
  if (!scale.is_number() || !zero.is_number_integer()) return std::nullopt;
  QuantizedWeight weight =
      block_weight(name, "PT2E", *traced.codes, nullptr, nullptr, traced.codes->shape(), Recipe::torchao);
  weight.graph_scale = {scale.get<double>(), to_integer(zero), traced.nodes};
  return weight;
}

std::optional<QuantizedWeight> pt2e_weight(const StoredModel& model, const std::string& name,
                                           const Dequantized& traced) {
  const Node& node = *traced.nodes[0];
  const Item& codes = *traced.codes;
  const Json low = literal_of(node, "quant_min");
  const Json high = literal_of(node, "quant_max");
  if ((codes.dtype() != DType::int8 && codes.dtype() != DType::uint8) || codes.count() == 0 ||
      !low.is_number_integer() || !high.is_number_integer())
    return std::nullopt;
  std::optional<QuantizedWeight> weight;
  if (node.target.ends_with("_per_channel.default")) weight = per_channel(model, name, codes, node);
  if (node.target.ends_with("_per_tensor.default")) weight = per_tensor(name, traced);
  if (!weight) return std::nullopt;
  auto& scheme = block_scheme_of(*weight);
  if (low < scheme.low || high > scheme.high || low >= high) return std::nullopt;
  std::tie(scheme.low, scheme.high) = std::pair(low.get<float>(), high.get<float>());
  add_study(*weight, study_observer);
  return weight;
}

/// The sizes of the batch norms that the graph no longer runs, since `prepare_pt2e` folded them into other layers.
std::set<int64_t> folded_norm_sizes(const StoredModel& model) {
  std::set<const Item*> run;
  for (const Node* node : model.nodes()) run.insert(model.behind(*node, "running_var"));
  std::set<int64_t> sizes;
  for (const Item& item : model.items()) {
    if (leaf_name(item.name) == "running_var" && !run.contains(&item)) sizes.insert(item.count());
  }
  return sizes;
}

}  // namespace

void find_pt2e(const StoredModel& model, std::vector<QuantizedWeight>& found) {
  const std::vector<Dequantized> all = trace_dequantized(model);
  if (all.empty()) return;
  std::multiset<std::string_view> modules;
  for (const Dequantized& traced : all) modules.insert(traced.consumer != nullptr ? traced.consumer->module : "");
  const bool is_calibrated =
      model.clues().program->operators.contains("quantized_decomposed.quantize_per_tensor.default");
  const std::set<int64_t> folded = folded_norm_sizes(model);
  for (const Dequantized& traced : all) {
    if (traced.consumer == nullptr) continue;
    const Item* leftover = leftover_of(model, traced);
    std::string name = leftover != nullptr ? leftover->name : name_in(traced.consumer->module, "weight");
    const bool is_a_guess = modules.count(traced.consumer->module) > 1 || model.find(name) != nullptr ||
                            argument_of(*traced.consumer, "weight") == nullptr;
    if (leftover == nullptr && is_a_guess) name = traced.codes->name;
    QuantizedWeight& weight = found.emplace_back(
        pt2e_weight(model, name, traced)
            .value_or(unknown_weight(name, fmt::format("PT2E by {}", traced.nodes[0]->target), {traced.codes})));
    if (leftover != nullptr) weight.parts.push_back(leftover->as(QuantizedPart::Role::floats));
    weight.is_calibrated = is_calibrated;
    if (name.find("parametrizations.") != std::string::npos)
      weight.refusal = "PT2E has folded a parametrization into it; quantize the new model with PT2E";
    if (weight.shape.size() > 1 &&
        (folded.contains(weight.shape[0]) || folded.contains(weight.shape[1]) || model.find(name + "_bias") != nullptr))
      weight.refusal =
          "a batch norm may be folded into it, which a trainer's weight lacks; quantize the new model with PT2E";
  }
}

}  // namespace pt2kit
