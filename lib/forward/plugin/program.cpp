// Runs an exported program: binds its signature to weights and inputs, and writes back what it mutates.

#include "graph.h"

namespace pt2kit::plugin {
namespace {

class Program final : public ForwardModel {
 public:
  Program(const Json& module, const NamedValues& weights) {
    std::set<std::string> weight_inputs;
    std::unordered_map<std::string, size_t> position_of;
    for (const Json& spec : module.at("signature").at("input_specs")) {
      const std::string& kind = spec.begin().key();
      const Json& body = spec.front();
      if (kind == "user_input") {
        add_user_input(body.at("arg"), module.at("graph"), position_of);
      } else if (kind == "constant_input" || kind == "token") {
        bound_.emplace_back();  // Its value is written into the nodes.
      } else {
        const std::string name = body.at(kind + "_name");
        const auto weight = weights.find(name);
        if (weight == weights.end())
          throw std::runtime_error("the graph takes " + name + ", which could not be loaded");
        position_of[name] = bound_.size();
        bound_.push_back(weight->second);
        weight_inputs.insert(body.at("arg").at("name").get<std::string>());
        if (weight->second.isTensor() && weight->second.toTensor().dim() > 0)
          devices_.insert(weight->second.toTensor().device().str());
      }
    }
    for (const Json& spec : module.at("signature").at("output_specs")) {
      const std::string& kind = spec.begin().key();
      const bool mutates = kind.ends_with("_mutation");
      outputs_.push_back(
          {kind == "user_output" || kind == "loss_output",
           mutates ? std::optional(position_of.at(spec.front().at(kind.substr(0, kind.rfind('_')) + "_name")))
                   : std::nullopt});
    }
    std::set<std::string> missing;
    graph_ = std::make_unique<Graph>(module.at("graph"), weight_inputs, missing);
    std::string names;
    for (const std::string& name : missing) names += (names.empty() ? "" : ", ") + name;
    // Python's own functions are named by their modules, such as torch._functorch.predispatch._add_batch_dim.
    const bool is_python =
        names.find("torch._") != std::string::npos || names.find("higher_order.") != std::string::npos;
    if (!names.empty())
      throw std::runtime_error(
          "these operators are missing: " + names +
          (is_python ? ". Those of PyTorch itself exist only in Python: save the program after run_decompositions()"
                     : ". --load-library brings custom ones"));
  }

  Values run(const NodeObserver* observer) override {
    if (inputs.size() != user_positions_.size()) throw std::runtime_error("the number of inputs is wrong");
    Values arguments = bound_;
    for (size_t i = 0; i < inputs.size(); ++i) arguments[user_positions_[i]] = inputs[i];
    Values results = graph_->run(arguments, {observer, &gpus, devices_.size() > 1});
    Values answers;
    for (size_t i = 0; i < results.size(); ++i) {
      const Output& output = outputs_.at(i);
      if (output.mutates) arguments[*output.mutates].toTensor().copy_(results[i].toTensor());
      if (output.is_answer) answers.push_back(std::move(results[i]));
    }
    return answers;
  }

 private:
  struct Output {
    bool is_answer;
    std::optional<size_t> mutates;
  };

  /// An input that is a number takes the value that it was exported with.
  void add_user_input(const Json& argument, const Json& graph, std::unordered_map<std::string, size_t>& position_of) {
    if (argument.contains("as_tensor")) {
      position_of[argument.front().at("name")] = bound_.size();
      user_positions_.push_back(bound_.size());
    }
    c10::IValue& value = bound_.emplace_back();
    if (argument.contains("as_sym_int") && argument.front().contains("as_name")) {
      const Json& size = graph.at("sym_int_values").at(argument.front().at("as_name").get<std::string>());
      value = (size.contains("as_int") ? size : size.at("as_expr").at("hint")).at("as_int").get<int64_t>();
    }
  }

  Values bound_;
  std::vector<size_t> user_positions_;
  std::vector<Output> outputs_;
  std::set<std::string> devices_;
  std::unique_ptr<Graph> graph_;
};

}  // namespace

std::unique_ptr<ForwardModel> open_program(std::string_view json, const NamedValues& weights) {
  return std::make_unique<Program>(Json::parse(json).at("graph_module"), weights);
}

}  // namespace pt2kit::plugin
