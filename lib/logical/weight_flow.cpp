#include "lib/logical/weight_flow.h"

#include <algorithm>
#include "formats/pt2/graph/operators.h"
#include "formats/support/text.h"

namespace pt2kit {
namespace {

/// Where a value comes from.
struct ValueOrigin {
  static constexpr uint32_t kNone = UINT32_MAX;
  /// The largest weight that the value is made from. It is forgotten at the first operator that could not pass a scale
  /// on.
  uint32_t weight = kNone;
  bool has_input = false;
  bool is_transposed = false;

  bool is_weight_alone() const { return weight != kNone && !has_input; }
};

struct Operand {
  ValueOrigin origin;
  std::string_view argument;
};

bool swaps_two_axes(const Node& node, const Operator& op) {
  if (op.name != "permute")
    return op.name == "t" || op.name == "transpose" || op.name == "numpy_T" || op.name == "mT" || op.name == "swapaxes";
  const Literal* order = node.inputs.back().literal;
  return order != nullptr && (order->text.starts_with("[1") || order->text.starts_with("[-1"));
}

bool takes_number(const Node& node) {
  return std::ranges::any_of(node.inputs, [](const Argument& argument) {
    return argument.literal != nullptr && (argument.literal->kind == "as_float" || argument.literal->kind == "as_int");
  });
}

bool is_bias(const Operator& op, const Operand& operand) {
  return operand.argument.ends_with("bias") ||
         (operand.argument == "self" && (op.name == "addmm" || op.name == "baddbmm"));
}

class Tracer {
 public:
  explicit Tracer(const Model& model)
      : model_(model), program_(*model.program), flows_(model.weights.size()), origins_(program_.values.size()) {}

  std::vector<WeightFlow> trace() {
    start_from_weights();
    for (const size_t value : values_in(program_.user_inputs)) origins_[value].has_input = true;
    for (const Graph& graph : program_.graphs) {
      for (const Node& node : graph.nodes) follow(node);
    }
    return std::move(flows_);
  }

 private:
  void start_from_weights() {
    const std::vector<bool> live = live_values(program_);
    const std::vector<bool> written = written_values(program_);
    for (size_t i = 0; i < flows_.size(); ++i) {
      const auto input = program_.weights.find(model_.weights[i].graph_name());
      if (input == program_.weights.end()) continue;
      const size_t value = input->second.value;
      flows_[i].is_written = written[value] || program_.mutated_buffers.contains(input->first);
      flows_[i].is_read = live[value] || flows_[i].is_written;
      origins_[value].weight = static_cast<uint32_t>(i);
    }
  }

  void follow(const Node& node) {
    const Operator& op = operators_.of(node);
    if (op.role == Role::describes) return;
    bool has_input = false;
    operands_.clear();
    for (const Argument& argument : node.inputs) {
      for (const size_t value : argument.values) {
        has_input |= origins_[value].has_input;
        if (origins_[value].weight != ValueOrigin::kNone) operands_.push_back({origins_[value], argument.name});
      }
    }
    ValueOrigin result;
    if (op.role == Role::wraps) {
      enter_subgraphs(node);
    } else if (!operands_.empty()) {
      result = combine(node, op, has_input);
    }
    result.has_input = has_input;
    for (const Argument& output : node.outputs) {
      for (const size_t value : output.values) origins_[value] = result;
    }
  }

  void enter_subgraphs(const Node& node) {
    for (const Argument& argument : node.inputs) {
      if (!argument.subgraph) continue;
      for (const size_t value : values_in(program_.graphs[*argument.subgraph].inputs)) origins_[value].has_input = true;
    }
    for (const auto& [outer, inner] : forwarded_values(program_, node)) origins_[inner] = origins_[outer];
  }

  /// Records what a node does with the weights among its operands, and returns the origin of its result.
  ValueOrigin combine(const Node& node, const Operator& op, bool has_input) {
    if (op.role == Role::views || op.role == Role::copies) {
      ValueOrigin same =
          operands_.front().argument == node.inputs.front().name ? operands_.front().origin : ValueOrigin();
      same.is_transposed ^= swaps_two_axes(node, op);
      return same;
    }
    if (has_input) record_readers(node);
    if (op.role != Role::scales && op.role != Role::shifts)
      std::erase_if(operands_,
                    [&](const Operand& operand) { return operand.origin.has_input || is_bias(op, operand); });
    if (operands_.empty()) return {};
    const Operand main =
        *std::ranges::max_element(operands_, {}, [&](const Operand& operand) { return size_of_weight(operand); });
    WeightFlow& flow = flows_[main.origin.weight];
    for (const Operand& other : operands_) {
      if (op.role != Role::shifts && other.origin.weight != main.origin.weight)
        flow.factors.insert(other.origin.weight);
    }
    const bool may_scale = op.role == Role::scales || op.name.find("dequantize") != std::string_view::npos;
    if (may_scale && !has_input && takes_number(node)) flow.scaled_in = node.target;
    if (op.role == Role::multiplies_matrices && has_input) record_orientation(main, flow);
    return main.origin;
  }

  uint64_t size_of_weight(const Operand& operand) const {
    return static_cast<uint64_t>(model_.weights[operand.origin.weight].meta.layout.count());
  }

  void record_readers(const Node& node) {
    for (const Operand& operand : operands_) {
      if (!operand.origin.is_weight_alone()) continue;
      const Weight& weight = model_.weights[operand.origin.weight];
      const bool is_plain = is_floating(weight.meta.dtype) && size_of(weight.meta.dtype) > 1 && !is_frozen(weight);
      std::set<std::string_view>& readers = flows_[operand.origin.weight].readers;
      if (!is_plain || !is_within(weight.name, node.module)) readers.insert(node.module);
      // A layer's bias shows whose weight this is, even where the node was traced elsewhere.
      const auto bias = std::ranges::find(operands_, "bias", &Operand::argument);
      if (!is_plain && bias != operands_.end()) readers.insert(parent_module(model_.weights[bias->origin.weight].name));
    }
  }

  static void record_orientation(const Operand& matrix, WeightFlow& flow) {
    const bool is_on_right = matrix.argument == "mat2" || matrix.argument == "other" || matrix.argument == "batch2";
    const Orientation found =
        is_on_right != matrix.origin.is_transposed ? Orientation::inputs_by_outputs : Orientation::outputs_by_inputs;
    flow.orientation =
        flow.orientation == Orientation::unknown || flow.orientation == found ? found : Orientation::both;
  }

  const Model& model_;
  const Program& program_;
  Operators operators_;
  std::vector<WeightFlow> flows_;
  std::vector<ValueOrigin> origins_;  // By value.
  std::vector<Operand> operands_;     // The operands of the present node that come from a weight.
};

}  // namespace

std::vector<WeightFlow> trace_weights(const Model& model) { return Tracer(model).trace(); }

}  // namespace pt2kit
