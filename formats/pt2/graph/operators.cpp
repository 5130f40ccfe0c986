#include "formats/pt2/graph/operators.h"

#include <algorithm>
#include "formats/support/text.h"

namespace pt2kit {
namespace {

Role role_of(std::string_view name) {
  const auto among = [&](std::string_view names) { return is_word_of(names, name); };
  if (among("_assert_tensor_metadata sym_size sym_numel sym_stride sym_storage_offset")) return Role::describes;
  if (among("alias as_strided chunk contiguous detach diagonal expand expand_as flatten mT movedim narrow numpy_T "
            "permute reshape reshape_as select slice split split_with_sizes squeeze swapaxes t to transpose type_as "
            "unbind unflatten unfold unsqueeze view view_as _unsafe_view"))
    return Role::views;
  if (among("clone _to_copy lift_fresh_copy")) return Role::copies;
  if (among("mul multiply div divide true_divide")) return Role::scales;
  if (among("add sub subtract")) return Role::shifts;
  return among("linear mm bmm matmul addmm baddbmm") ? Role::multiplies_matrices : Role::other;
}

Operator describe(std::string_view target) {
  const std::vector<std::string_view> parts = split(target, '.');
  if (parts.size() < 2) return {target};
  Operator described{.name = parts[1], .is_aten = parts[0] == "aten"};
  const bool has_underscore =
      described.name.ends_with('_') && (!described.name.starts_with("__") || described.name.starts_with("__i"));
  if (has_underscore) described.name.remove_suffix(1);
  if (described.is_aten) described.role = role_of(described.name);
  if (parts[0] == "higher_order") described.role = Role::wraps;
  // Operators such as detach_ and squeeze_ change a description, and no value.
  described.is_in_place = has_underscore && described.role != Role::views;
  return described;
}

bool has_any(std::span<const Argument> arguments, const std::vector<bool>& flags) {
  return std::ranges::any_of(arguments, [&](const Argument& argument) {
    return std::ranges::any_of(argument.values, [&](size_t value) { return flags[value]; });
  });
}

void set_all(std::span<const Argument> arguments, std::vector<bool>& flags) {
  for (const Argument& argument : arguments) {
    for (const size_t value : argument.values) flags[value] = true;
  }
}

/// Whether a node has no effect except for the tensors that it returns.
bool is_pure(const Node& node, const Operator& op) {
  return op.is_aten && !op.is_in_place && !node.outputs.empty() &&
         std::ranges::none_of(node.outputs, [](const Argument& output) { return output.values.empty(); }) &&
         std::ranges::find(node.inputs, "out", &Argument::name) == node.inputs.end();
}

}  // namespace

const Operator& Operators::of(const Node& node) {
  const auto [found, is_new] = known_.try_emplace(node.target.data());
  if (is_new) found->second = describe(node.target);
  return found->second;
}

std::vector<bool> live_values(const Program& program) {
  std::vector<bool> live(program.values.size());
  Operators operators;
  for (const Graph& graph : program.graphs) {
    set_all(graph.outputs, live);
    for (auto node = graph.nodes.rbegin(); node != graph.nodes.rend(); ++node) {
      const Operator& op = operators.of(*node);
      if (op.role != Role::describes && (has_any(node->outputs, live) || !is_pure(*node, op)))
        set_all(node->inputs, live);
    }
  }
  return live;
}

std::vector<bool> written_values(const Program& program) {
  std::vector<bool> written(program.values.size());
  Operators operators;
  for (auto graph = program.graphs.rbegin(); graph != program.graphs.rend(); ++graph) {
    for (auto node = graph->nodes.rbegin(); node != graph->nodes.rend(); ++node) {
      const Operator& op = operators.of(*node);
      if (node->inputs.empty()) continue;
      if (op.is_in_place || (op.role == Role::views && has_any(node->outputs, written)))
        set_all(node->inputs.first(1), written);
      if (node->inputs.back().name == "out") set_all(node->inputs.last(1), written);
      if (op.role != Role::wraps) continue;
      for (const auto& [outer, inner] : forwarded_values(program, *node))
        written[outer] = written[outer] || written[inner];
    }
  }
  return written;
}

}  // namespace pt2kit
