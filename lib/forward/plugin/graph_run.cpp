#include "graph_run.h"

#include <chrono>

namespace pt2kit::plugin {
namespace {

c10::IValue fetch(const Operand& operand, Values& slots) {
  if (operand.kind == Operand::Kind::constant) return operand.constant;
  if (operand.kind == Operand::Kind::value) {
    c10::IValue value = operand.is_last_use ? std::move(slots[operand.slot]) : slots[operand.slot];
    if (operand.conversion != Operand::Conversion::none && !value.isTensor()) convert(value, operand.conversion);
    return value;
  }
  if (operand.kind == Operand::Kind::dict) {
    c10::impl::GenericDict dict(c10::StringType::get(), operand.item_type);
    for (size_t i = 0; i < operand.items.size(); i += 2)
      dict.insert(operand.items[i].constant, fetch(operand.items[i + 1], slots));
    return dict;
  }
  c10::impl::GenericList list(operand.item_type);
  list.reserve(operand.items.size());
  for (const Operand& item : operand.items) list.push_back(fetch(item, slots));
  return list;
}

/// Calls `visit` on each tensor of a value that has dimensions. Scalars on the host go with any device.
template <typename Visit>
void for_each_tensor(c10::IValue& value, const Visit& visit) {
  if (value.isTensor() && value.toTensor().defined() && (value.toTensor().dim() > 0 || !value.toTensor().is_cpu()))
    visit(value.toTensor());
  if (!value.isList()) return;
  const c10::impl::GenericList list = value.toList();
  for (size_t i = 0; i < list.size(); ++i) {
    c10::IValue item = list.get(i);
    if (!item.isTensor()) continue;
    for_each_tensor(item, visit);
    list.set(i, std::move(item));
  }
}

/// Brings a call's tensors together on one device: that of the tensor that it writes, or else of its weights, or else a
/// GPU.
void gather_on_one_device(const Instruction& instruction, Values& stack) {
  std::optional<c10::Device> target;
  int best = -1;
  for (size_t i = 0; i < stack.size(); ++i) {
    for_each_tensor(stack[i], [&](const at::Tensor& tensor) {
      const int claim = !instruction.written.empty() && i == instruction.written[0] ? 3
                        : instruction.operands[i].is_weight                         ? 2
                        : tensor.is_cpu()                                           ? 0
                                                                                    : 1;
      if (claim > best) std::tie(best, target) = std::pair(claim, tensor.device());
    });
  }
  if (!target) return;
  for (c10::IValue& value : stack) for_each_tensor(value, [&](at::Tensor& tensor) { tensor = tensor.to(*target); });
}

}  // namespace

GraphRun::GraphRun(const Graph& graph, Values inputs, const RunContext& context)
    : graph_(graph), context_(context), slots_(graph.slot_count()) {
  if (inputs.size() != graph.inputs().size())
    throw std::runtime_error("a graph takes " + std::to_string(graph.inputs().size()) + " inputs, and was given " +
                             std::to_string(inputs.size()));
  store(graph.inputs(), inputs);
}

void GraphRun::store(const std::vector<std::optional<size_t>>& places, Values& values) {
  for (size_t i = 0; i < places.size() && i < values.size(); ++i) {
    if (const auto& place = places[i]) slots_[*place] = std::move(values[i]);
  }
  values.clear();
}

void GraphRun::perform(const Instruction& instruction) {
  if (context_.spans_devices && !instruction.has_subgraph) {
    // The devices that this node would assert were the devices of the export.
    if (instruction.target == "aten._assert_tensor_metadata.default") return stack_.clear();
    gather_on_one_device(instruction, stack_);
  }
  if (context_.observer == nullptr || instruction.has_subgraph) return instruction.action(stack_, context_);
  const auto start = std::chrono::steady_clock::now();
  instruction.action(stack_, context_);
  synchronize(*context_.gpus);
  (*context_.observer)(instruction.target, graph_.module_of(instruction),
                       std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
}

void GraphRun::advance() {
  const Instruction& instruction = graph_.instructions()[position_++];
  for (const Operand& operand : instruction.operands) stack_.push_back(fetch(operand, slots_));
  try {
    perform(instruction);
  } catch (const c10::Error& error) {
    const std::string& module = graph_.module_of(instruction);
    throw std::runtime_error(instruction.target + (module.empty() ? "" : " in " + module) + ": " +
                             error.what_without_backtrace());
  }
  for (c10::IValue& value : stack_) flatten_into(results_, std::move(value));
  stack_.clear();
  store(instruction.results, results_);
}

Values GraphRun::finish() {
  while (position_ < graph_.instructions().size()) advance();
  for (const Operand& output : graph_.outputs()) flatten_into(results_, fetch(output, slots_));
  return std::move(results_);
}

}  // namespace pt2kit::plugin
