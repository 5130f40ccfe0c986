#include "program.h"

namespace pt2kit::plugin {
namespace {

void refuse_missing(const std::set<std::string>& operators) {
  std::string names;
  for (const std::string& name : operators) names += (names.empty() ? "" : ", ") + name;
  // Python's own functions are named by their modules, such as torch._functorch.predispatch._add_batch_dim.
  const bool is_python = names.find("torch._") != std::string::npos || names.find("higher_order.") != std::string::npos;
  throw std::runtime_error(
      "these operators are missing: " + names +
      (is_python ? ". Those of PyTorch itself exist only in Python: save the program after run_decompositions()"
                 : ". --load-library brings custom ones"));
}

/// A tensor subclass "a.weight" is loaded as "a._weight_qdata" and its like, which the graph asks for by attribute.
c10::IValue parts_of(const std::string& name, const NamedValues& weights) {
  const std::string prefix = std::string(name).insert(name.rfind('.') + 1, "_") + "_";
  c10::impl::GenericDict parts(c10::StringType::get(), c10::TensorType::get());
  for (const auto& [key, value] : weights) {
    if (key.starts_with(prefix)) parts.insert(key.substr(prefix.size()), value);
  }
  if (parts.empty()) throw std::runtime_error("the graph takes " + name + ", which could not be loaded");
  return parts;
}

}  // namespace

Program::Program(const Json& module, const NamedValues& weights) {
  for (const Json& spec : module.at("signature").at("input_specs")) add_input(spec, module.at("graph"), weights);
  for (const Json& spec : module.at("signature").at("output_specs")) add_output(spec);
  output_spec_ = module.value(Json::json_pointer("/module_call_graph/0/signature/out_spec"), "");
  std::set<std::string> missing;
  graph_ = std::make_unique<Graph>(module.at("graph"), weight_inputs_, missing);
  if (!missing.empty()) refuse_missing(missing);
}

void Program::add_input(const Json& spec, const Json& graph, const NamedValues& weights) {
  const std::string& kind = spec.begin().key();
  const Json& body = spec.front();
  sources_.push_back({kind, ""});
  bound_.emplace_back();
  if (kind == "user_input") return add_user_input(body.at("arg"), graph);
  if (kind == "constant_input" || kind == "token") return;  // Such an input's value is written into the nodes.
  const std::string& name = sources_.back().name = body.at(kind + "_name");
  const c10::IValue& weight = bound_.back() = weights.contains(name) ? weights.at(name) : parts_of(name, weights);
  position_of_[name] = bound_.size() - 1;
  weight_inputs_.insert(body.at("arg").at("name").get<std::string>());
  if (weight.isTensor() && weight.toTensor().dim() > 0) devices_.insert(weight.toTensor().device().str());
}

// An input that is a number takes the value that it was exported with.
void Program::add_user_input(const Json& argument, const Json& graph) {
  if (argument.contains("as_tensor")) {
    sources_.back().name = argument.front().at("name");
    position_of_[sources_.back().name] = user_positions_.emplace_back(bound_.size() - 1);
  }
  if (argument.contains("as_sym_int") && argument.front().contains("as_name")) {
    const Json& size = graph.at("sym_int_values").at(argument.front().at("as_name").get<std::string>());
    bound_.back() = (size.contains("as_int") ? size : size.at("as_expr").at("hint")).at("as_int").get<int64_t>();
  }
}

void Program::add_output(const Json& spec) {
  const std::string& kind = spec.begin().key();
  Output& output = outputs_.emplace_back(Output{kind == "user_output" || kind == "loss_output", std::nullopt});
  if (kind.ends_with("_mutation"))
    output.mutates = position_of_.at(spec.front().at(kind.substr(0, kind.rfind('_')) + "_name"));
}

Values Program::arguments() const {
  if (inputs.size() != user_positions_.size()) throw std::runtime_error("the number of inputs is wrong");
  Values values = bound_;
  for (size_t i = 0; i < inputs.size(); ++i) values[user_positions_[i]] = inputs[i];
  return values;
}

GraphRun Program::begin(const NodeObserver* observer) const {
  return {*graph_, arguments(), {observer, &gpus, devices_.size() > 1}};
}

Values Program::finish(GraphRun& run) const {
  Values results = run.finish();
  Values answers;
  Values mutated;
  for (size_t i = 0; i < results.size(); ++i) {
    const Output& output = outputs_.at(i);
    if (output.mutates && mutated.empty()) mutated = arguments();
    if (output.mutates) mutated[*output.mutates].toTensor().copy_(results[i].toTensor());
    if (output.is_answer) answers.push_back(std::move(results[i]));
  }
  return answers;
}

Values Program::run(const NodeObserver* observer) {
  GraphRun whole = begin(observer);
  return finish(whole);
}

}  // namespace pt2kit::plugin
