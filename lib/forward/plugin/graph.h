#pragma once

#include <nlohmann/json.hpp>
#include <set>

#include <ATen/core/dispatch/Dispatcher.h>
#include "model.h"

namespace pt2kit::plugin {

using Json = nlohmann::json;

/// How to get one argument of a call.
struct Operand {
  enum class Kind : uint8_t { constant, value, list, dict };
  /// The type that a number must become to suit the operator's schema.
  enum class Conversion : uint8_t { none, to_tensor, to_double };

  Kind kind = Kind::constant;
  c10::IValue constant = {};
  size_t slot = 0;
  bool is_last_use = false;
  bool is_weight = false;
  Conversion conversion = Conversion::none;
  std::vector<Operand> items = {};  // A dictionary's items are keys and values in turn.
  c10::TypePtr item_type = c10::AnyType::get();
};

void convert(c10::IValue& value, Operand::Conversion conversion);

/// The state of one run of a program, subgraphs included.
struct RunContext {
  const NodeObserver* observer = nullptr;
  const std::vector<c10::Device>* gpus = nullptr;
  bool spans_devices = false;
};

/// Turns a stack of arguments into a stack of results.
using Action = std::function<void(Values&, const RunContext&)>;

/// One call of a module. A graph's first call is the call of the model itself.
struct ModuleCall {
  std::string path;
  size_t ordinal = 0;  // The call's number among the calls of its module.
  size_t parent = 0;
};

struct Instruction {
  std::string target;
  std::string node;
  size_t call = 0;  // The innermost call that the instruction was traced in.
  std::vector<Operand> operands;
  Action action;
  bool has_subgraph = false;
  std::vector<size_t> written;  // The operands that the instruction changes.
  /// A slot for each result, with lists flattened. A result that nothing reads has none.
  std::vector<std::optional<size_t>> results;
};

/// A graph whose operators are resolved and whose values have slots. The subgraphs that only set a mode are inlined.
class Graph {
 public:
  /// Operators that cannot be found are added to `missing`, so that one refusal names them all.
  Graph(const Json& graph, const std::set<std::string>& weight_inputs, std::set<std::string>& missing);

  /// Takes one value for each input, and returns the outputs with lists flattened.
  Values run(Values inputs, const RunContext& context) const;

  /// The operand for an argument of the schema, as `type` wants it.
  Operand operand_for(const Json& argument, const c10::TypePtr& type);

  const std::vector<Instruction>& instructions() const { return instructions_; }
  const std::vector<std::optional<size_t>>& inputs() const { return inputs_; }
  const std::vector<Operand>& outputs() const { return outputs_; }
  const std::vector<ModuleCall>& calls() const { return calls_; }
  size_t slot_count() const { return slot_count_; }
  const std::string& module_of(const Instruction& instruction) const { return calls_[instruction.call].path; }

 private:
  void add_nodes(const Json& graph, size_t outer_call, std::set<std::string>& missing);
  void inline_subgraph(const Json& node, size_t setting_count, size_t outer_call, std::set<std::string>& missing);
  size_t call_of(const Json& node, size_t outer_call);
  size_t slot_of(const std::string& name);
  Operand value_operand(const std::string& name, const c10::TypePtr& type);
  Operand list_operand(const Json& items, const std::string& item_kind, const c10::TypePtr& type);
  void add_results(const Json& output, std::vector<std::optional<size_t>>& results);
  void find_last_uses();

  std::unordered_map<std::string, size_t> slots_;  // The slots of the graph or subgraph that is being added.
  size_t slot_count_ = 0;
  std::set<size_t> weight_slots_;
  std::vector<std::optional<size_t>> inputs_;
  std::vector<Instruction> instructions_;
  std::vector<Operand> outputs_;
  std::vector<ModuleCall> calls_ = {{}};
  std::unordered_map<std::string, size_t> calls_by_key_;
  std::unordered_map<std::string, size_t> call_counts_;
};

/// Calls `visit` on each operand that is no list or dictionary.
template <typename Visit>
void for_each_leaf(const std::vector<Operand>& operands, const Visit& visit) {
  for (const Operand& operand : operands) {
    if (operand.items.empty()) {
      visit(operand);
    } else {
      for_each_leaf(operand.items, visit);
    }
  }
}

/// Appends a value, or each of its items if it is a list or a tuple.
void flatten_into(Values& out, c10::IValue value);

/// Finds an operator by a target such as "aten.add.Tensor", which is the overload Tensor of aten::add.
std::optional<c10::OperatorHandle> find_operator(const std::string& target);

/// Gives the instruction one operand for each parameter of the schema.
void bind_arguments(Graph& graph, const c10::FunctionSchema& schema, const std::string& target, const Json& inputs,
                    Instruction& instruction);

// Each `bind` function fills in the operands and the action, and says whether it knew the target.
bool bind_operator(Graph& graph, const std::string& target, const Json& inputs, Instruction& instruction);
bool bind_scalar_function(Graph& graph, const Json& inputs, Instruction& instruction);
bool bind_quantized(Graph& graph, const Json& inputs, Instruction& instruction);
bool bind_higher_order(Graph& graph, const Json& inputs, Instruction& instruction, std::set<std::string>& missing);
/// Binds the wrappers that call one operator: `with_effects` and both forms of `auto_functionalized`.
bool bind_wrapper(Graph& graph, const Json& inputs, Instruction& instruction, std::set<std::string>& missing);

/// The action, as the node `wrap_with_autocast` with these constant operands would run it.
Action under_autocast(const std::vector<Operand>& settings, Action action);

}  // namespace pt2kit::plugin
