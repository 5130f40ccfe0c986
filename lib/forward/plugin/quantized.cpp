// The operators of PT2E and torchao graphs that PyTorch defines only in Python.

#include <torch/csrc/jit/frontend/function_schema_parser.h>
#include <map>

#include "graph.h"

namespace pt2kit::plugin {
namespace {

/// One number for each index of `axis`, shaped to broadcast against `values`.
at::Tensor along(const c10::IValue& numbers, const at::Tensor& values, const c10::IValue& axis) {
  std::vector<int64_t> shape(values.sizes().size(), 1);
  shape.at(static_cast<size_t>(c10::maybe_wrap_dim(axis.toInt(), values.dim()))) = -1;
  return numbers.toTensor().view(shape);
}

c10::ScalarType float_type(const c10::IValue& chosen) { return chosen.isNone() ? at::kFloat : chosen.toScalarType(); }

// Multiplying by the inverse, and not dividing, is what gives PyTorch's codes.
c10::IValue quantize_tensor(const Values& in) {
  const at::Tensor levels = in[0].toTensor().to(at::kFloat).mul(1 / in[1].toDouble()).round();
  return levels.add(in[2].toInt()).clamp(in[3].toInt(), in[4].toInt()).to(in[5].toScalarType());
}

c10::IValue dequantize_tensor(const Values& in) {
  return in[0].toTensor().to(float_type(in[6])).sub(in[2].toInt()).mul(in[1].toDouble());
}

c10::IValue quantize_channels(const Values& in) {
  const at::Tensor values = in[0].toTensor().to(at::kFloat);
  const at::Tensor levels = values.mul(along(in[1], values, in[3]).reciprocal()).round();
  return levels.add(along(in[2], values, in[3])).clamp(in[4].toInt(), in[5].toInt()).to(in[6].toScalarType());
}

c10::IValue dequantize_channels(const Values& in) {
  const at::Tensor& codes = in[0].toTensor();
  const at::Tensor levels = in[2].isNone() ? codes : codes.sub(along(in[2], codes, in[3]));
  return levels.mul(along(in[1], codes, in[3])).to(float_type(in[7]));
}

c10::IValue part_of_subclass(const Values& in) { return in[0].toGenericDict().at(in[1]); }

}  // namespace

bool bind_quantized(Graph& graph, const Json& inputs, Instruction& instruction) {
  const auto define = [](const std::string& parameters, c10::IValue (*function)(const Values&)) {
    return std::pair(torch::jit::parseSchema("function(" + parameters + ") -> Tensor"), function);
  };
  static const std::string per_tensor = "Tensor input, float scale, int zero_point, ";
  static const std::string per_channel = "Tensor input, Tensor scales, Tensor? zero_points, int axis, ";
  static const std::string codes = "int quant_min, int quant_max, ScalarType dtype";
  static const std::string decoded = codes + ", ScalarType? out_dtype=None";
  static const std::map<std::string, decltype(define("", nullptr))> functions = {
      {"quantized_decomposed.quantize_per_tensor.default", define(per_tensor + codes, quantize_tensor)},
      {"quantized_decomposed.dequantize_per_tensor.default", define(per_tensor + decoded, dequantize_tensor)},
      {"quantized_decomposed.quantize_per_channel.default", define(per_channel + codes, quantize_channels)},
      {"quantized_decomposed.dequantize_per_channel.default", define(per_channel + decoded, dequantize_channels)},
      {"export.access_subclass_inner_tensor.default", define("Any src_subclass_tensor, str attr", part_of_subclass)}};
  const auto found = functions.find(instruction.target);
  if (found == functions.end()) return false;
  bind_arguments(graph, found->second.first, instruction.target, inputs, instruction);
  instruction.action = [function = found->second.second](Values& stack, const RunContext& /*context*/) {
    stack = {function(stack)};
  };
  return true;
}

}  // namespace pt2kit::plugin
