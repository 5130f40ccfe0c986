#include "lib/match/graph_ties.h"

#include <map>

#include "formats/support/text.h"

namespace pt2kit {
namespace {

/// For each module, the weights that its nodes read, in the order of the graph.
using ReadsByModule = std::unordered_map<std::string_view, std::vector<std::string_view>>;

ReadsByModule find_reads(const Program& program, std::set<std::string_view>& used) {
  std::unordered_map<size_t, std::string_view> weight_of;
  for (const auto& [name, weight] : program.weights) weight_of.emplace(weight.value, name);
  ReadsByModule reads;
  for (const Graph& graph : program.graphs) {
    const auto note = [&](std::span<const Argument> arguments, std::vector<std::string_view>* list) {
      for (const Argument& argument : arguments) {
        for (const size_t value : argument.values) {
          const auto weight = weight_of.find(value);
          if (weight == weight_of.end()) continue;
          used.insert(weight->second);
          if (list != nullptr) list->push_back(weight->second);
        }
      }
    };
    for (const Node& node : graph.nodes) {
      const bool wraps = node.target.starts_with("higher_order.");
      note(node.inputs, wraps ? nullptr : &reads[node.module]);
      if (!wraps) continue;
      for (const auto& [outer, inner] : forwarded_values(program, node)) {
        if (const auto weight = weight_of.find(outer); weight != weight_of.end())
          weight_of.emplace(inner, weight->second);
      }
    }
    note(graph.outputs, nullptr);
  }
  return reads;
}

}  // namespace

WeightUse find_weight_use(const Program& program) {
  WeightUse use;
  // By module and leaf name. A module reads its own and its children's parameters as a matter of course.
  std::map<std::pair<std::string_view, std::string_view>, std::set<std::string_view>> foreign_reads;
  for (const auto& [module, names] : find_reads(program, use.used)) {
    for (const std::string_view name : names) {
      if (program.weights.at(name).kind == WeightKind::parameter && !is_within(name, module))
        foreign_reads[{module, leaf_name(name)}].insert(name);
    }
  }
  for (const auto& [name, weight] : program.weights) {
    if (weight.kind != WeightKind::parameter || use.used.contains(name)) continue;
    const TensorMeta meta = program.meta_of(weight.value);
    std::set<std::string_view> partners;
    for (const std::string_view other : foreign_reads[{parent_module(name), leaf_name(name)}]) {
      const TensorMeta other_meta = program.meta_of(program.weights.at(other).value);
      if (other_meta.dtype == meta.dtype && other_meta.layout.shape == meta.layout.shape) partners.insert(other);
    }
    if (partners.size() == 1) use.ties.emplace_back(name, *partners.begin());
  }
  std::ranges::sort(use.ties);
  return use;
}

}  // namespace pt2kit
