// Tensors that an operator combines must be on one device. So values are joined into groups along the graph, each group
// goes where its weights are, and a group with weights on two devices cannot run.

#include <set>
#include <tuple>
#include "formats/io/json.h"
#include "formats/pt2/graph/repair.h"
#include "formats/support/disjoint_sets.h"
#include "lib/fill/kernels.h"
#include "lib/fill/placement.h"

namespace pt2kit {
namespace {

bool has_device_argument(const Node& node) {
  return std::ranges::any_of(node.inputs, [](const Argument& argument) { return argument.device() != nullptr; });
}

bool is_transfer(const Node& node) {
  return has_device_argument(node) &&
         (node.target.starts_with("aten.to.") || node.target.starts_with("aten._to_copy."));
}

class GraphPlacer {
 public:
  GraphPlacer(const Model& model, const Placement& placement, Faults& faults)
      : model_(model),
        program_(*model.program),
        placement_(placement),
        faults_(faults),
        groups_(program_.values.size()),
        at_start_(program_.values.size()),
        rewrite_(program_) {}

  GraphRewrite place() {
    for_each_node([&](const Node& node) { join(node); });
    for (const Weight& weight : model_.weights) pin_weight(weight);
    for_each_node([&](const Node& node) { pin_results(node); });
    for (size_t value = 0; value < program_.values.size(); ++value)
      rewrite_.move_value(value, device_of(value), at_start_[value]);
    for_each_node([&](const Node& node) { finish(node); });
    repair_for_devices(program_, rewrite_);
    return std::move(rewrite_);
  }

 private:
  struct Pin {
    Device device;
    std::string_view by;
  };

  template <typename Visit>
  void for_each_node(const Visit& visit) {
    for (const Graph& graph : program_.graphs) {
      for (const Node& node : graph.nodes) visit(node);
    }
  }

  const Device& saved(size_t value) const { return program_.values[value].device(); }

  /// Joins values that were on one device. Values that were on different devices belong to an operator that allows it.
  void join_alike(const std::vector<size_t>& values) {
    std::map<std::string, size_t> first_on;
    for (const size_t value : values) groups_.join(value, first_on.emplace(saved(value).text(), value).first->second);
  }

  /// The inputs that must be where the node computes. A scalar on the CPU goes with tensors on any device.
  std::vector<size_t> bound_inputs(const Node& node) const {
    std::vector<size_t> inputs = values_in(node.inputs);
    if (is_transfer(node)) return {};
    if (node.target.starts_with("aten.copy") && inputs.size() > 1) inputs.resize(1);
    const auto is_scalar = [&](size_t value) { return program_.values[value].type->rank == 0; };
    if (!std::ranges::all_of(inputs, is_scalar)) std::erase_if(inputs, is_scalar);
    return inputs;
  }

  void join(const Node& node) {
    std::vector<size_t> together = values_in(node.outputs);
    const auto forwarded = forwarded_values(program_, node);
    bool is_traced_through = !forwarded.empty() && node.target.starts_with("higher_order.wrap_with");
    for (const auto& [outer, inner] : forwarded) groups_.join(outer, inner);
    for (const Argument& argument : node.inputs) {
      if (!argument.subgraph) continue;
      const Graph& subgraph = program_.graphs[*argument.subgraph];
      const std::vector<size_t> results = values_in(subgraph.outputs);
      is_traced_through &= results.size() == together.size();
      for (size_t i = 0; is_traced_through && i < results.size(); ++i) groups_.join(results[i], together[i]);
      if (is_traced_through) return;
      for (const size_t value : values_in(subgraph.inputs)) together.push_back(value);
      together.insert(together.end(), results.begin(), results.end());
    }
    for (const size_t value : bound_inputs(node)) together.push_back(value);
    join_alike(together);
  }

  void pin_weight(const Weight& weight) {
    const auto input = program_.weights.find(weight.graph_name());
    if (input == program_.weights.end()) return;
    at_start_[input->second.value] = weight.meta.layout.offset == 0;
    const Pin& pin =
        pins_.emplace(groups_.find(input->second.value), Pin{weight.meta.device, weight.name}).first->second;
    if (pin.device == weight.meta.device) return;
    faults_.add("{} on {} and {} on {} meet in the graph with no transfer between them", pin.by, pin.device.text(),
                weight.name, weight.meta.device.text());
    faults_.advise(
        "Place them together, or export the model with a .to(device) between them. Without -o, any placement can be "
        "loaded.");
  }

  /// A node that names a device makes its results where its module is placed.
  void pin_results(const Node& node) {
    const auto device = has_device_argument(node) ? placement_.of_module(node.module) : std::nullopt;
    if (!device) return;
    for (const size_t value : values_in(node.outputs)) pins_.emplace(groups_.find(value), Pin{*device, node.module});
  }

  Device device_of(size_t value) {
    const auto pin = pins_.find(groups_.find(value));
    return pin == pins_.end() ? placement_.of_saved(saved(value)) : pin->second.device;
  }

  void finish(const Node& node) {
    std::vector<size_t> values = values_in(node.outputs);
    for (const size_t value : values_in(node.inputs)) values.push_back(value);
    for (const Argument& argument : node.inputs) {
      if (argument.device() == nullptr) continue;
      // Autocast names only a type of device, and a wrong type silently changes precision.
      const auto witness =
          std::ranges::find_if(values, [&](size_t value) { return saved(value).type == argument.device()->type; });
      const bool is_bare_autocast = node.target.find("autocast") != std::string_view::npos && witness == values.end();
      if (is_bare_autocast && !values.empty()) continue;
      rewrite_.move_argument(argument,
                             witness == values.end() ? placement_.of_saved(*argument.device()) : device_of(*witness));
    }
    if (values.empty() || is_transfer(node) || node.target.starts_with("higher_order.")) return;
    const Device device = device_of(values.front());
    const std::vector<size_t> inputs = values_in(node.inputs);
    const Json* dtype = inputs.empty() ? nullptr : &member_or_null(program_.values[inputs[0]].type->record, "dtype");
    if (device.type != saved(values.front()).type &&
        checked_kernels_.emplace(node.target, device.type, dtype != nullptr ? *dtype : Json()).second)
      check_kernel(program_, node, device, faults_);
    for (const size_t value : values) {
      const bool moved_apart = saved(value) == saved(values.front()) && device_of(value) != device;
      if (moved_apart && program_.values[value].type->rank == 0 && !device_of(value).is_cpu()) {
        faults_.add("{} would get the scalar {} on {} for tensors on {}", node.target, program_.values[value].name,
                    device_of(value).text(), device.text());
      }
    }
  }

  const Model& model_;
  const Program& program_;
  const Placement& placement_;
  Faults& faults_;
  DisjointSets groups_;
  std::vector<bool> at_start_;  // Whether each value is a weight at the start of its storage.
  GraphRewrite rewrite_;
  std::map<size_t, Pin> pins_;
  // Each key is an operator, a device type and a dtype.
  std::set<std::tuple<std::string_view, std::string, Json>> checked_kernels_;
};

}  // namespace

GraphRewrite place_graph(const Model& model, const Placement& placement, Faults& faults) {
  return GraphPlacer(model, placement, faults).place();
}

}  // namespace pt2kit
