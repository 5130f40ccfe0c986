#include "formats/pt2/graph/program.h"

#include "formats/torch/records.h"

namespace pt2kit {

TensorMeta Program::meta_of(size_t value) const {
  return reading_json(name, [&] { return read_tensor_meta(values[value].type->record); });
}

std::vector<size_t> values_in(std::span<const Argument> arguments) {
  std::vector<size_t> values;
  for (const Argument& argument : arguments)
    values.insert(values.end(), argument.values.begin(), argument.values.end());
  return values;
}

std::vector<std::pair<size_t, size_t>> forwarded_values(const Program& program, const Node& node) {
  std::vector<std::pair<size_t, size_t>> pairs;
  for (const std::string_view copy :
       {"aten.detach.", "aten.detach_.", "aten.alias.", "aten.clone.", "aten.contiguous.", "aten.lift_fresh_copy."}) {
    if (!node.target.starts_with(copy)) continue;
    const std::vector<size_t> in = values_in(node.inputs);
    const std::vector<size_t> out = values_in(node.outputs);
    if (in.size() == 1 && out.size() == 1) pairs.emplace_back(in[0], out[0]);
  }
  // A subgraph's inputs are the tensors that follow it among the node's arguments.
  for (size_t i = 0; i < node.inputs.size(); ++i) {
    const auto& subgraph = node.inputs[i].subgraph;
    if (!subgraph) continue;
    const std::vector<size_t> outer = values_in(node.inputs.subspan(i + 1));
    const std::vector<size_t> inner = values_in(program.graphs[*subgraph].inputs);
    for (size_t k = 0; outer.size() == inner.size() && k < outer.size(); ++k) pairs.emplace_back(outer[k], inner[k]);
  }
  return pairs;
}

std::vector<std::string_view> weights_feeding(const Program& program,
                                              const std::function<bool(const Node&, const Argument&)>& is_wanted) {
  std::vector<bool> feeds(program.values.size());
  // Backwards, so that what an operator says of its input reaches the weight in one pass.
  for (auto graph = program.graphs.rbegin(); graph != program.graphs.rend(); ++graph) {
    for (auto node = graph->nodes.rbegin(); node != graph->nodes.rend(); ++node) {
      for (const Argument& argument : node->inputs) {
        if (argument.values.size() == 1 && is_wanted(*node, argument)) feeds[argument.values[0]] = true;
      }
      for (const auto& [outer, inner] : forwarded_values(program, *node)) feeds[outer] = feeds[outer] || feeds[inner];
    }
  }
  std::vector<std::string_view> names;
  for (const auto& [name, weight] : program.weights) {
    if (feeds[weight.value]) names.push_back(name);
  }
  return names;
}

}  // namespace pt2kit
