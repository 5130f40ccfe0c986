// The operators that call another operator.

#include <ATen/ops/empty_strided.h>
#include <map>

#include "graph.h"

namespace pt2kit::plugin {
namespace {

using Keywords = std::map<std::string, c10::IValue>;

std::string called_operator(const Json& argument) {
  return argument.at("arg").at("as_operator").get<std::string>().substr(std::string_view("torch.ops.").size());
}

/// An operator that returns nothing still fills one position among its wrapper's results.
void call_for_results(const Action& call, Values& stack, const RunContext& context) {
  call(stack, context);
  if (stack.empty()) stack.emplace_back();
}

/// `with_effects(token, operator, ...)` orders side effects, which running nodes in order does anyway.
bool bind_effects(Graph& graph, const std::string& target, const Json& arguments, Instruction& instruction) {
  if (!bind_operator(graph, target, arguments, instruction)) return false;
  instruction.action = [call = instruction.action](Values& stack, const RunContext& context) {
    call_for_results(call, stack, context);
    stack.emplace(stack.begin());
  };
  return true;
}

/// `auto_functionalized(operator, ...)` calls an operator on copies of what it would change, and returns those copies
/// too.
bool bind_on_copies(Graph& graph, const std::string& target, const Json& arguments, Instruction& instruction) {
  if (!bind_operator(graph, target, arguments, instruction)) return false;
  instruction.action = [call = instruction.action, written = instruction.written](Values& stack,
                                                                                  const RunContext& context) {
    Values copies;
    for (const size_t index : written) copies.push_back(stack[index] = stack[index].deepcopy());
    call_for_results(call, stack, context);
    stack.insert(stack.end(), copies.begin(), copies.end());
  };
  return true;
}

/// Views are described by their offset in the storage, so the copy keeps all that lies before and between its elements.
at::Tensor copy_with_layout(const at::Tensor& base) {
  int64_t extent = base.storage_offset() + 1;
  for (int64_t axis = 0; axis < base.dim(); ++axis) extent += (base.size(axis) - 1) * base.stride(axis);
  if (base.numel() == 0) return base.clone();
  return base.as_strided({extent}, {1}, 0).clone().as_strided(base.sizes(), base.strides(), base.storage_offset());
}

std::vector<int64_t> integers_of(const c10::IValue& list) {
  std::vector<int64_t> integers;
  for (const c10::IValue& item : list.toListRef()) integers.push_back(item.toInt());
  return integers;
}

/// The view that the keywords which begin with `prefix` describe.
c10::IValue view_of(const Keywords& keywords, const std::string& prefix, const Values& bases) {
  const auto has = [&](const char* key) { return keywords.contains(prefix + key); };
  const auto get = [&](const char* key) { return keywords.at(prefix + key); };
  if (has("_dtype"))  // This is the argument of an out= variant, whose values are never read.
    return at::empty_strided(integers_of(get("_size")), integers_of(get("_stride")),
                             at::TensorOptions(get("_dtype").toScalarType()).device(get("_device").toDevice()));
  if (get("_base_index").isNone()) return {};
  const at::Tensor& base = bases.at(static_cast<size_t>(get("_base_index").toInt())).toTensor();
  if (has("_storage_offset"))
    return base.as_strided(integers_of(get("_size")), integers_of(get("_stride")), get("_storage_offset").toInt());
  if (!has("_slice_dim")) return base;
  return base.slice(get("_slice_dim").toInt(), get("_slice_start").toInt(), get("_slice_end").toInt());
}

c10::IValue written_argument(const Keywords& keywords, const c10::Argument& parameter, const Values& bases) {
  const std::string prefix = "_" + parameter.name();
  const auto length = keywords.find(prefix + "_length");
  if (length == keywords.end()) return view_of(keywords, prefix, bases);
  if (length->second.isNone()) return {};
  const auto optional = parameter.type()->cast<c10::OptionalType>();
  c10::impl::GenericList list((optional ? optional->getElementType() : parameter.type())->containedType(0));
  for (int64_t i = 0; i < length->second.toInt(); ++i)
    list.push_back(view_of(keywords, prefix + "_" + std::to_string(i), bases));
  return list;
}

/// `auto_functionalized_v2(operator, ...)` gives what the operator changes as views of `_all_bases`. It calls the
/// operator on views of copies, and returns those copies too.
bool bind_on_copied_bases(Graph& graph, const std::string& target, const Json& arguments, Instruction& instruction) {
  const auto handle = find_operator(target);
  if (!handle) return false;
  const std::vector<c10::Argument>& parameters = handle->schema().arguments();
  Json plain = Json::array();
  std::vector<const Json*> others;
  for (const Json& argument : arguments) {
    const std::string name = argument.at("name");
    if (handle->schema().argumentIndexWithName(name)) {
      plain.push_back(argument);
    } else {
      others.push_back(&argument);
    }
  }
  for (const c10::Argument& parameter : parameters) {
    if (parameter.alias_info() != nullptr && parameter.alias_info()->isWrite())
      plain.push_back({{"name", parameter.name()}, {"arg", {{"as_none", true}}}});
  }
  bind_operator(graph, target, plain, instruction);
  std::vector<std::string> names;
  for (const Json* argument : others) {
    names.push_back(argument->at("name"));
    instruction.operands.push_back(graph.operand_for(argument->at("arg"), c10::AnyType::get()));
  }
  instruction.action = [call = instruction.action, written = std::exchange(instruction.written, {}), names,
                        &parameters](Values& stack, const RunContext& context) {
    Keywords keywords;
    for (size_t i = 0; i < names.size(); ++i) keywords[names[i]] = std::move(stack[parameters.size() + i]);
    stack.resize(parameters.size());
    Values bases;
    if (keywords.contains("_all_bases")) flatten_into(bases, keywords.at("_all_bases"));
    for (c10::IValue& base : bases) base = base.isTensor() ? c10::IValue(copy_with_layout(base.toTensor())) : base;
    for (const size_t index : written) stack[index] = written_argument(keywords, parameters[index], bases);
    call_for_results(call, stack, context);
    stack.insert(stack.end(), bases.begin(), bases.end());
  };
  return true;
}

}  // namespace

bool bind_wrapper(Graph& graph, const Json& inputs, Instruction& instruction, std::set<std::string>& missing) {
  const auto bind = instruction.target == "higher_order.with_effects"             ? bind_effects
                    : instruction.target == "higher_order.auto_functionalized"    ? bind_on_copies
                    : instruction.target == "higher_order.auto_functionalized_v2" ? bind_on_copied_bases
                                                                                  : nullptr;
  if (bind == nullptr) return false;
  const int position = bind == bind_effects ? 1 : 0;
  const std::string target = called_operator(inputs.at(static_cast<size_t>(position)));
  if (!bind(graph, target, Json(inputs.begin() + position + 1, inputs.end()), instruction)) missing.insert(target);
  return true;
}

}  // namespace pt2kit::plugin
