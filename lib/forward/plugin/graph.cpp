#include "graph.h"

#include <sstream>

#include "graph_run.h"

namespace pt2kit::plugin {
namespace {

/// A stack reads "key,path,class;key,path,class", innermost last. A later call of a module has another key.
std::vector<std::pair<std::string, std::string>> keys_and_paths(const std::string& stack) {
  std::vector<std::pair<std::string, std::string>> frames;
  std::istringstream lines(stack);
  for (std::string frame; std::getline(lines, frame, ';');) {
    const size_t end = frame.rfind(',');
    const size_t start = end == std::string::npos || end == 0 ? std::string::npos : frame.rfind(',', end - 1);
    if (start != std::string::npos) frames.emplace_back(frame.substr(0, end), frame.substr(start + 1, end - start - 1));
  }
  return frames;
}

/// The name of a value, or "" for a constant.
std::string name_in(const Json& argument) {
  if (!argument.is_object() || argument.empty())
    return argument.is_array() && !argument.empty() ? name_in(argument[0]) : "";
  if (argument.contains("name")) return argument.at("name");
  return argument.contains("as_name") ? argument.at("as_name").get<std::string>() : name_in(argument.front());
}

constexpr size_t kAutocastSettings = 4;

/// The number of a wrapper's arguments that come before its subgraph, if all it does is set a mode.
std::optional<size_t> settings_of(const std::string& target) {
  if (target == "higher_order.wrap_with_autocast") return kAutocastSettings;
  return target == "higher_order.wrap_with_set_grad_enabled" ? std::optional<size_t>(1) : std::nullopt;
}

}  // namespace

void flatten_into(Values& out, c10::IValue value) {
  if (value.isList()) {
    for (const c10::IValue& item : value.toListRef()) flatten_into(out, item);
  } else if (value.isTuple()) {
    for (const c10::IValue& item : value.toTupleRef().elements()) flatten_into(out, item);
  } else {
    out.push_back(std::move(value));
  }
}

Graph::Graph(const Json& graph, const std::set<std::string>& weight_inputs, std::set<std::string>& missing) {
  for (const Json& input : graph.at("inputs")) add_results(input, inputs_);
  for (const std::string& name : weight_inputs) weight_slots_.insert(slot_of(name));
  add_nodes(graph, 0, missing);
  for (const Json& output : graph.at("outputs")) outputs_.push_back(operand_for(output, c10::AnyType::get()));
  find_last_uses();
}

void Graph::add_nodes(const Json& graph, size_t outer_call, std::set<std::string>& missing) {
  for (const Json& node : graph.at("nodes")) {
    Instruction instruction;
    instruction.target = node.at("target");
    if (const std::string prefix = "torch.ops."; instruction.target.starts_with(prefix))
      instruction.target.erase(0, prefix.size());
    // In older archives a node has no name, and only its values have names.
    instruction.node =
        node.value("name", Json()).is_string() ? node.at("name").get<std::string>() : name_in(node.at("outputs"));
    instruction.call = call_of(node, outer_call);
    if (const auto settings = settings_of(instruction.target)) {
      inline_subgraph(node, *settings, instruction.call, missing);
      continue;
    }
    const Json& inputs = node.at("inputs");
    const bool known = instruction.target.starts_with("higher_order.")
                           ? bind_wrapper(*this, inputs, instruction, missing) ||
                                 bind_higher_order(*this, inputs, instruction, missing)
                           : bind_scalar_function(*this, inputs, instruction) ||
                                 bind_quantized(*this, inputs, instruction) ||
                                 bind_operator(*this, instruction.target, inputs, instruction);
    if (!known) missing.insert(instruction.target);
    for (const Json& output : node.at("outputs")) add_results(output, instruction.results);
    instructions_.push_back(std::move(instruction));
  }
}

// The subgraph's names are bound to the slots outside, so its modules are compared and traced like any other modules.
void Graph::inline_subgraph(const Json& node, size_t setting_count, size_t outer_call, std::set<std::string>& missing) {
  const Json& arguments = node.at("inputs");
  const Json& subgraph = arguments.at(setting_count).at("arg").at("as_graph").at("graph");
  std::vector<Operand> settings;
  std::unordered_map<std::string, size_t> names;
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (i == setting_count) continue;
    const Operand operand = operand_for(arguments[i].at("arg"), c10::AnyType::get());
    if (i < setting_count) {
      settings.push_back(operand);
    } else if (operand.kind == Operand::Kind::value) {
      names[name_in(subgraph.at("inputs").at(i - setting_count - 1))] = operand.slot;
    }
  }
  std::swap(slots_, names);
  const size_t first = instructions_.size();
  add_nodes(subgraph, outer_call, missing);
  for (size_t i = 0; i < node.at("outputs").size(); ++i) {
    const auto slot = slots_.find(name_in(subgraph.at("outputs").at(i)));
    if (slot != slots_.end()) names[name_in(node.at("outputs")[i])] = slot->second;
  }
  slots_ = std::move(names);
  for (size_t i = first; i < instructions_.size() && setting_count == kAutocastSettings; ++i)
    instructions_[i].action = under_autocast(settings, std::move(instructions_[i].action));
}

size_t Graph::call_of(const Json& node, size_t outer_call) {
  const auto frames = keys_and_paths(node.at("metadata").value("nn_module_stack", ""));
  size_t call = frames.empty() ? outer_call : 0;
  for (const auto& [key, path] : frames) {
    if (path.empty()) continue;
    const auto [known, is_new] = calls_by_key_.emplace(std::to_string(call) + " " + key, calls_.size());
    if (is_new) calls_.push_back({path, call_counts_[path]++, call});
    call = known->second;
  }
  return call;
}

void Graph::add_results(const Json& output, std::vector<std::optional<size_t>>& results) {
  if (output.is_array()) {
    for (const Json& item : output) add_results(item, results);
  } else if (output.is_object() && (output.contains("name") || output.contains("as_name"))) {
    results.emplace_back(slot_of(output.at(output.contains("name") ? "name" : "as_name")));
  } else if (output.is_object() && !output.empty()) {
    add_results(output.front(), results);
  } else {
    results.emplace_back();
  }
}

// An operand that is a value's last use moves it out of its slot, so it is freed as soon as that call returns.
void Graph::find_last_uses() {
  std::vector<bool> used_later(slot_count_);
  const std::function<void(std::vector<Operand>&)> visit_backwards = [&](std::vector<Operand>& operands) {
    for (auto operand = operands.rbegin(); operand != operands.rend(); ++operand) {
      visit_backwards(operand->items);
      if (operand->kind != Operand::Kind::value) continue;
      operand->is_last_use = !used_later[operand->slot];
      used_later[operand->slot] = true;
    }
  };
  visit_backwards(outputs_);
  for (auto instruction = instructions_.rbegin(); instruction != instructions_.rend(); ++instruction) {
    for (std::optional<size_t>& result : instruction->results) {
      if (result && !used_later[*result]) result.reset();
    }
    visit_backwards(instruction->operands);
  }
}

Values Graph::run(Values inputs, const RunContext& context) const {
  return GraphRun(*this, std::move(inputs), context).finish();
}

}  // namespace pt2kit::plugin
