#include "lib/fill/placement.h"

#include "formats/support/text.h"

namespace pt2kit {
namespace {

/// The module prefix that a key means for a model: "emb", "emb." and "MODEL:emb" all give "emb".
std::string module_prefix(std::string key, const Model& model) {
  if (key.starts_with(model.name + ":")) key.erase(0, model.name.size() + 1);
  if (key.ends_with('.')) key.pop_back();
  return key;
}

bool names_module(const std::string& key, const Model& model) {
  const std::string prefix = module_prefix(key, model);
  const auto in_graph = [&](const Graph& graph) {
    return std::ranges::any_of(graph.nodes, [&](const Node& node) { return is_within(node.module, prefix); });
  };
  return !prefix.empty() &&
         (std::ranges::any_of(model.weights, [&](const Weight& weight) { return is_within(weight.name, prefix); }) ||
          (model.program && std::ranges::any_of(model.program->graphs, in_graph)));
}

template <typename Test>
bool any_saved_device(const Model& model, const Test& test) {
  return std::ranges::any_of(model.weights, test, &Weight::expected_device) ||
         (model.program && std::ranges::any_of(model.program->types, test, &ValueType::device));
}

/// A GPU model, or a meta model that stands for one, keeps tensors on the CPU on purpose. A CPU model does not.
bool keeps_cpu_on_purpose(const Model& model) {
  if (any_saved_device(model, [](const Device& device) { return !device.is_cpu() && !device.is_meta(); })) return true;
  if (!model.program || !any_saved_device(model, [](const Device& device) { return device.is_meta(); })) return false;
  bool has_cpu_input = false;
  for (const Argument& input : model.program->user_inputs) {
    for (const size_t value : input.values) {
      if (model.program->values[value].device().is_meta()) return true;
      has_cpu_input = true;
    }
  }
  return !has_cpu_input;
}

}  // namespace

Placement::Placement(const Model& model, const MaterializeOptions& options)
    : cpu_is_on_purpose_(keeps_cpu_on_purpose(model)) {
  if (!options.device.empty()) whole_ = parse_target_device(options.device);
  for (const auto& [key, text] : options.place) {
    const Device device = parse_target_device(text);
    if (key == model.name) {
      whole_ = device;
    } else if (names_module(key, model)) {
      by_module_.emplace(by_module_.begin(), module_prefix(key, model), device);
    } else if (const auto saved = parse_device(key)) {
      by_saved_.emplace(by_saved_.begin(), *saved, device);
    }
  }
  std::ranges::stable_sort(by_module_, std::greater<>(), [](const auto& rule) { return rule.first.size(); });
}

Device Placement::of_saved(const Device& saved) const {
  const auto rule = std::ranges::find_if(by_saved_, [&](const auto& pair) { return pair.first == saved; });
  if (rule != by_saved_.end()) return rule->second;
  if (whole_ && !(saved.is_cpu() && cpu_is_on_purpose_)) return *whole_;
  return saved.is_meta() ? Device{} : saved;
}

std::optional<Device> Placement::of_module(std::string_view name) const {
  const auto rule = std::ranges::find_if(by_module_, [&](const auto& pair) { return is_within(name, pair.first); });
  return rule == by_module_.end() ? std::nullopt : std::optional(rule->second);
}

Device Placement::of_weight(const Weight& weight) const {
  return of_module(weight.name).value_or(of_saved(weight.expected_device));
}

void check_place_keys(const Target& target, const std::vector<size_t>& models, const MaterializeOptions& options) {
  Faults faults(ErrorKind::not_found);
  for (const auto& rule : options.place) {
    const std::string& key = rule.first;
    const auto saved = parse_device(key);
    const auto knows_key = [&](size_t index) {
      const Model& model = target.models[index];
      return key == model.name || names_module(key, model) ||
             any_saved_device(model, [&](const Device& device) { return device == saved; });
    };
    if (std::ranges::none_of(models, knows_key))
      faults.add("{}: it is not a model, a module prefix or a saved device", key);
  }
  faults.refuse_if_any(fmt::format("--place names nothing in {}", target.name));
}

void place_weights(Model& model, const Placement& placement, Faults& faults) {
  // Placing one name of a tie places the tensor.
  std::map<size_t, Device> chosen;
  for (const Weight& weight : model.weights) {
    const auto device = placement.of_module(weight.name);
    if (device && !weight.views.empty() && weight.byte_count() > 0) chosen.emplace(weight.views[0].storage, *device);
  }
  for (Weight& weight : model.weights) {
    if (!weight.is_tensor()) continue;
    Device device = placement.of_weight(weight);
    if (!weight.views.empty() && weight.byte_count() > 0) {
      const Device& shared = chosen.emplace(weight.views[0].storage, device).first->second;
      if (shared != device && placement.of_module(weight.name)) {
        faults.add("{}: it is placed on {}, but shares storage with a tensor on {}", weight.name, device.text(),
                   shared.text());
      }
      device = shared;
    }
    if (device == weight.meta.device) continue;
    if (weight.is_pickled() && weight.wrapper.empty())
      faults.add("{}: it is {}, which cannot be moved to {}", weight.name, weight.meta.opaque, device.text());
    weight.meta.device = device;
  }
}

}  // namespace pt2kit
