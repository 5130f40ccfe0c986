// Binds nodes to the dispatcher's operators, and to the Python functions that compute symbolic sizes.

#include <cmath>
#include <map>

#include "graph.h"

namespace pt2kit::plugin {
namespace {

using c10::IValue;

bool is_whole(const IValue& value) { return value.isInt() || value.isBool(); }
int64_t whole(const IValue& value) { return value.toScalar().toLong(); }
double real(const IValue& value) { return value.toScalar().toDouble(); }

int64_t floor_divide(int64_t a, int64_t b) {
  if (b == 0) throw std::runtime_error("a size is divided by zero");
  return a / b - (a % b != 0 && (a < 0) != (b < 0) ? 1 : 0);
}

using ScalarFunction = std::function<IValue(const Values&)>;

/// Python's rule: whole numbers give a whole number, and anything else a float.
template <typename OnWhole, typename OnReal>
ScalarFunction binary(OnWhole on_whole, OnReal on_real) {
  return [=](const Values& in) {
    return is_whole(in.at(0)) && is_whole(in.at(1)) ? IValue(on_whole(whole(in[0]), whole(in[1])))
                                                    : IValue(on_real(real(in[0]), real(in[1])));
  };
}

template <typename Function>
ScalarFunction binary(Function function) {
  return binary(function, function);
}

template <typename Function>
ScalarFunction bitwise(Function function) {
  return [=](const Values& in) {
    const int64_t result = function(whole(in.at(0)), whole(in.at(1)));
    return in[0].isBool() && in[1].isBool() ? IValue(result != 0) : IValue(result);
  };
}

ScalarFunction rounding(double (*function)(double)) {
  return
      [=](const Values& in) { return is_whole(in.at(0)) ? whole(in[0]) : static_cast<int64_t>(function(real(in[0]))); };
}

const std::map<std::string, ScalarFunction>& scalar_functions() {
  static const std::map<std::string, ScalarFunction> functions = {
      {"_operator.add", binary(std::plus<>())},
      {"_operator.sub", binary(std::minus<>())},
      {"_operator.mul", binary(std::multiplies<>())},
      {"_operator.eq", binary(std::equal_to<>())},
      {"_operator.ne", binary(std::not_equal_to<>())},
      {"_operator.lt", binary(std::less<>())},
      {"_operator.le", binary(std::less_equal<>())},
      {"_operator.gt", binary(std::greater<>())},
      {"_operator.ge", binary(std::greater_equal<>())},
      {"_operator.floordiv", binary(floor_divide, [](double a, double b) { return std::floor(a / b); })},
      {"_operator.mod", binary([](int64_t a, int64_t b) { return a - floor_divide(a, b) * b; },
                               [](double a, double b) { return a - std::floor(a / b) * b; })},
      {"_operator.pow",
       binary(
           [](int64_t a, int64_t b) {
             return b < 0 ? IValue(std::pow(a, b))
                          : IValue(static_cast<int64_t>(std::llroundl(std::pow(static_cast<long double>(a), b))));
           },
           [](double a, double b) { return std::pow(a, b); })},
      {"_operator.truediv", [](const Values& in) { return real(in.at(0)) / real(in.at(1)); }},
      {"_operator.neg",
       [](const Values& in) { return is_whole(in.at(0)) ? IValue(-whole(in[0])) : IValue(-real(in[0])); }},
      {"_operator.abs",
       [](const Values& in) {
         return is_whole(in.at(0)) ? IValue(std::abs(whole(in[0]))) : IValue(std::abs(real(in[0])));
       }},
      {"_operator.pos", [](const Values& in) { return in.at(0); }},
      {"_operator.and_", bitwise(std::bit_and<>())},
      {"_operator.or_", bitwise(std::bit_or<>())},
      {"_operator.xor", bitwise(std::bit_xor<>())},
      {"_operator.lshift", bitwise([](int64_t a, int64_t b) { return a << b; })},
      {"_operator.rshift", bitwise([](int64_t a, int64_t b) { return a >> b; })},
      {"torch.sym_max", binary([](auto a, auto b) { return std::max(a, b); })},
      {"torch.sym_min", binary([](auto a, auto b) { return std::min(a, b); })},
      {"torch.sym_not", [](const Values& in) { return whole(in.at(0)) == 0; }},
      {"torch.sym_ite", [](const Values& in) { return in.at(whole(in.at(0)) != 0 ? 1 : 2); }},
      {"torch.sym_float", [](const Values& in) { return real(in.at(0)); }},
      {"torch.sym_int", rounding(std::trunc)},
      {"math.trunc", rounding(std::trunc)},
      {"math.floor", rounding(std::floor)},
      {"math.ceil", rounding(std::ceil)},
      {"builtins.round", rounding(std::nearbyint)},
      {"torch._sym_sqrt", [](const Values& in) { return std::sqrt(real(in.at(0))); }},
      {"torch.sym_sum",
       [](const Values& in) {
         int64_t sum = 0;
         for (const IValue& term : in.at(0).toListRef()) sum += whole(term);
         return sum;
       }},
  };
  return functions;
}

Operand schema_operand(Graph& graph, const c10::Argument& parameter, const Json* given, const std::string& target) {
  if (given == nullptr) {
    if (const auto& fallback = parameter.default_value()) return {Operand::Kind::constant, *fallback};
    throw std::runtime_error(target + " lacks its argument " + parameter.name() +
                             "; the archive may be from another version of PyTorch");
  }
  // One number stands for all of a list of fixed length, as in stride=2.
  if (const auto length = parameter.N(); length && given->contains("as_int")) {
    return graph.operand_for({{"as_ints", Json::array_t(static_cast<size_t>(*length), given->front())}},
                             parameter.type());
  }
  return graph.operand_for(*given, parameter.type());
}

}  // namespace

std::optional<c10::OperatorHandle> find_operator(const std::string& target) {
  const size_t first = target.find('.');
  const size_t last = target.rfind('.');
  if (first == last) return std::nullopt;
  const std::string overload = target.substr(last + 1);
  return c10::Dispatcher::singleton().findSchema(
      {target.substr(0, first) + "::" + target.substr(first + 1, last - first - 1),
       overload == "default" ? "" : overload});
}

bool bind_scalar_function(Graph& graph, const Json& inputs, Instruction& instruction) {
  const auto function = scalar_functions().find(instruction.target);
  if (function == scalar_functions().end()) return false;
  for (const Json& input : inputs)
    instruction.operands.push_back(graph.operand_for(input.at("arg"), c10::AnyType::get()));
  instruction.action = [&call = function->second](Values& stack, const RunContext& /*context*/) {
    stack = {call(stack)};
  };
  return true;
}

void bind_arguments(Graph& graph, const c10::FunctionSchema& schema, const std::string& target, const Json& inputs,
                    Instruction& instruction) {
  const std::vector<c10::Argument>& parameters = schema.arguments();
  std::vector<const Json*> given(parameters.size());
  for (size_t position = 0; position < inputs.size(); ++position) {
    const std::string name = inputs[position].at("name");
    const auto index = name.empty() ? position : static_cast<size_t>(schema.argumentIndexWithName(name).value_or(-1));
    if (index >= given.size())
      throw std::runtime_error(target + " has no argument " + name + "; the archive may be from a newer PyTorch");
    given[index] = &inputs[position].at("arg");
  }
  for (size_t i = 0; i < parameters.size(); ++i) {
    instruction.operands.push_back(schema_operand(graph, parameters[i], given[i], target));
    if (parameters[i].alias_info() != nullptr && parameters[i].alias_info()->isWrite())
      instruction.written.push_back(i);
  }
}

bool bind_operator(Graph& graph, const std::string& target, const Json& inputs, Instruction& instruction) {
  const auto handle = find_operator(target);
  if (!handle) return false;
  bind_arguments(graph, handle->schema(), target, inputs, instruction);
  instruction.action = [operation = *handle](Values& stack, const RunContext& /*context*/) {
    operation.callBoxed(stack);
  };
  return true;
}

}  // namespace pt2kit::plugin
