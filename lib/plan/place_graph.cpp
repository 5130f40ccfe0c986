// Tensors that an operator combines must be on one device. So values are joined into groups along the graph, each group
// goes where its weights are, and a group with weights on two devices cannot run.

#include "lib/match/disjoint_sets.h"
#include "lib/plan/placement.h"

namespace pt2kit {
namespace {

bool has_device_argument(const Node& node) {
  return std::ranges::any_of(node.inputs, [](const Argument& argument) { return argument.device.has_value(); });
}

bool is_transfer(const Node& node) {
  return has_device_argument(node) &&
         (node.target.starts_with("aten.to.") || node.target.starts_with("aten._to_copy."));
}

/// Decomposing a graph picks kernels that exist for one kind of device only.
bool runs_on(std::string_view target, const Device& device) {
  const auto has = [&](std::string_view part) { return target.find(part) != std::string_view::npos; };
  if (has("_for_cpu") || has("mkldnn")) return device.is_cpu();
  return !device.is_cpu() || !(has("cudnn") || has("_flash_attention") || has("_efficient_attention"));
}

class GraphPlacer {
 public:
  GraphPlacer(Model& model, const Placement& placement, Faults& faults)
      : model_(model),
        program_(*model.program),
        placement_(placement),
        faults_(faults),
        groups_(program_.values.size()) {
    for (const GraphValue& value : program_.values) saved_.push_back(value.device);
  }

  void place() {
    for_each_node([&](const Node& node) { join(node); });
    for (const Weight& weight : model_.weights) pin_weight(weight);
    for_each_node([&](const Node& node) {
      const auto device = has_device_argument(node) ? placement_.of_module(node.module) : std::nullopt;
      for (const size_t value : values_in(node.outputs)) {
        if (device) pins_.emplace(groups_.find(value), Pin{*device, node.module});
      }
    });
    for (size_t value = 0; value < saved_.size(); ++value) program_.set_device(value, device_of(value));
    for_each_node([&](Node& node) { finish(node); });
  }

 private:
  struct Pin {
    Device device;
    std::string_view by;
  };

  template <typename Visit>
  void for_each_node(const Visit& visit) {
    for (Graph& graph : program_.graphs) {
      for (Node& node : graph.nodes) visit(node);
    }
  }

  /// Joins values that were on one device. Those that were apart are of an operator that allows it.
  void join_alike(const std::vector<size_t>& values) {
    std::map<std::string, size_t> first_on;
    for (const size_t value : values) groups_.join(value, first_on.emplace(saved_[value].text(), value).first->second);
  }

  /// The inputs that must be where the node computes. A scalar on the CPU goes with tensors on any device.
  std::vector<size_t> bound_inputs(const Node& node) const {
    std::vector<size_t> inputs = values_in(node.inputs);
    if (is_transfer(node)) return {};
    if (node.target.starts_with("aten.copy") && inputs.size() > 1) inputs.resize(1);
    const auto is_scalar = [&](size_t value) { return program_.values[value].rank == 0; };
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
    const auto input = program_.weights.find(weight.name);
    if (input == program_.weights.end()) return;
    if (weight.meta.layout.offset == 0) program_.clear_storage_offset(input->second.value);
    const Pin& pin =
        pins_.emplace(groups_.find(input->second.value), Pin{weight.meta.device, weight.name}).first->second;
    if (pin.device == weight.meta.device) return;
    faults_.add("{} on {} and {} on {} meet in the graph with no transfer between them", pin.by, pin.device.text(),
                weight.name, weight.meta.device.text());
    faults_.advise(
        "Place them together, or export the model with a .to(device) between them. Without -o, any placement can be "
        "loaded.");
  }

  Device device_of(size_t value) {
    const auto pin = pins_.find(groups_.find(value));
    return pin == pins_.end() ? placement_.of_saved(saved_[value]) : pin->second.device;
  }

  void finish(Node& node) {
    std::vector<size_t> values = values_in(node.outputs);
    for (const size_t value : values_in(node.inputs)) values.push_back(value);
    for (Argument& argument : node.inputs) {
      if (!argument.device) continue;
      // Autocast names only a type of device, and a wrong one silently changes precision.
      const auto witness =
          std::ranges::find_if(values, [&](size_t value) { return saved_[value].type == argument.device->type; });
      const bool is_bare_autocast = node.target.find("autocast") != std::string_view::npos && witness == values.end();
      if (is_bare_autocast && !values.empty()) continue;
      program_.set_device(argument,
                          witness == values.end() ? placement_.of_saved(*argument.device) : device_of(*witness));
    }
    if (values.empty() || is_transfer(node) || node.target.starts_with("higher_order.")) return;
    const Device device = device_of(values.front());
    if (device.type != saved_[values.front()].type && !runs_on(node.target, device)) {
      faults_.add("the graph calls {}, which does not run on {}", node.target, device.text());
      faults_.advise("Export without run_decompositions(), or on the device that will run the model.");
    }
    for (const size_t value : values) {
      const bool moved_apart = saved_[value] == saved_[values.front()] && device_of(value) != device;
      if (moved_apart && program_.values[value].rank == 0 && !device_of(value).is_cpu()) {
        faults_.add("{} would get the scalar {} on {} for tensors on {}", node.target, program_.values[value].name,
                    device_of(value).text(), device.text());
      }
    }
  }

  Model& model_;
  Program& program_;
  const Placement& placement_;
  Faults& faults_;
  DisjointSets groups_;
  std::vector<Device> saved_;
  std::map<size_t, Pin> pins_;
};

}  // namespace

void place_graph(Model& model, const Placement& placement, Faults& faults) {
  if (model.program) GraphPlacer(model, placement, faults).place();
}

}  // namespace pt2kit
