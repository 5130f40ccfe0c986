#include "formats/pt2/graph/repair.h"

#include <algorithm>
#include <vector>
#include "formats/pt2/graph/operators.h"

namespace pt2kit {
namespace {

/// Whether each type of device chooses the strides of the result for itself.
bool has_own_strides(const Operator& op) {
  constexpr std::array kFamilies{"attention", "conv",    "batch_norm",   "group_norm", "instance_norm", "pool",
                                 "upsample",  "shuffle", "grid_sampler", "pad",        "fft",           "stft",
                                 "linalg",    "lstm",    "gru",          "rnn",        "transformer"};
  return !op.is_aten || std::ranges::any_of(kFamilies, [&](const char* family) {
    return op.name.find(family) != std::string_view::npos;
  });
}

class Repairer {
 public:
  Repairer(const Program& program, GraphRewrite& rewrite)
      : program_(program),
        rewrite_(rewrite),
        written_(written_values(program)),
        has_unsure_strides_(program.values.size()),
        is_weight_(program.values.size()) {
    for (const auto& [name, weight] : program.weights) is_weight_[weight.value] = true;
  }

  void repair(const Node& node) {
    const Operator& op = operators_.of(node);
    const std::vector<size_t> inputs = values_in(node.inputs);
    const std::vector<size_t> outputs = values_in(node.outputs);
    if (inputs.empty() || outputs.empty()) return;
    for (const auto& [outer, inner] : forwarded_values(program_, node)) {
      has_unsure_strides_[inner] = has_unsure_strides_[outer];
      if (op.role == Role::wraps) is_weight_[inner] = is_weight_[outer];
    }
    const bool inherits = op.role != Role::multiplies_matrices &&
                          std::ranges::any_of(inputs, [&](size_t value) { return has_unsure_strides_[value]; });
    if (inherits || has_own_strides(op)) {
      for (const size_t value : outputs) has_unsure_strides_[value] = true;
    }
    // The export drops a contiguous() that did nothing where it ran. A reshape may copy, which would lose a write.
    const bool needs_reshape = op.name.starts_with("view") && has_unsure_strides_[inputs[0]] && !written_[outputs[0]];
    // A meta export omits the copy of a constant, and a loaded one is a view, which cannot be detached in place.
    const bool needs_detach = op.name == "detach" && is_weight_[inputs[0]];
    if (needs_reshape || needs_detach) make_portable(node);
  }

 private:
  void make_portable(const Node& node) {
    const auto* pair =
        std::ranges::find(kPortableOperators, node.target, [](const auto& names) { return names.first; });
    if (pair != kPortableOperators.end()) rewrite_.retarget(node, pair->second);
  }

  const Program& program_;
  GraphRewrite& rewrite_;
  Operators operators_;
  // The next lists have a flag for each value.
  std::vector<bool> written_;
  std::vector<bool> has_unsure_strides_;
  std::vector<bool> is_weight_;
};

}  // namespace

void repair_for_devices(const Program& program, GraphRewrite& rewrite) {
  const auto changes_type = [&](const Node& node) {
    return !node.outputs.empty() && std::ranges::any_of(node.outputs[0].values, [&](size_t value) {
      return rewrite.device_of(value).type != program.values[value].device().type;
    });
  };
  if (rewrite.is_empty()) return;
  Repairer repairer(program, rewrite);
  for (const Graph& graph : program.graphs) {
    for (const Node& node : graph.nodes) {
      if (changes_type(node)) repairer.repair(node);
    }
  }
}

}  // namespace pt2kit
