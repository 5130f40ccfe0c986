// The operators that take subgraphs.

#include <ATen/autocast_mode.h>
#include <ATen/core/function.h>
#include <ATen/ops/stack.h>

#include "graph.h"

namespace pt2kit::plugin {
namespace {

using Subgraphs = std::vector<std::shared_ptr<const Graph>>;

Values flattened(const Values& values, size_t first, size_t end = SIZE_MAX) {
  Values out;
  for (size_t i = first; i < std::min(end, values.size()); ++i) flatten_into(out, values[i]);
  return out;
}

Values joined(Values first, const Values& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

bool is_true(const c10::IValue& value) {
  return value.isTensor() ? value.toTensor().is_nonzero() : value.toScalar().toBool();
}

Values row_of(const Values& tensors, int64_t row) {
  Values slices;
  for (const c10::IValue& tensor : tensors) slices.emplace_back(tensor.toTensor().select(0, row));
  return slices;
}

using Columns = std::vector<std::vector<at::Tensor>>;

void add_row(Columns& columns, const Values& row) {
  columns.resize(row.size());
  for (size_t i = 0; i < row.size(); ++i) {
    if (row[i].isTensor()) columns[i].push_back(row[i].toTensor());
  }
}

Values stacked(const Columns& columns) {
  Values out;
  for (const auto& column : columns) out.push_back(column.empty() ? c10::IValue() : at::stack(column));
  return out;
}

class AutocastScope {
 public:
  AutocastScope(c10::DeviceType device, const c10::IValue& dtype, bool enabled)
      : device_(device),
        old_dtype_(at::autocast::get_autocast_dtype(device)),
        was_enabled_(at::autocast::is_autocast_enabled(device)) {
    if (!dtype.isNone()) at::autocast::set_autocast_dtype(device, dtype.toScalarType());
    at::autocast::set_autocast_enabled(device, enabled);
  }
  AutocastScope(const AutocastScope&) = delete;
  AutocastScope& operator=(const AutocastScope&) = delete;
  ~AutocastScope() {
    at::autocast::set_autocast_dtype(device_, old_dtype_);
    at::autocast::set_autocast_enabled(device_, was_enabled_);
  }

 private:
  c10::DeviceType device_;
  c10::ScalarType old_dtype_;
  bool was_enabled_;
};

// In each of the next functions the stack holds the node's arguments without its subgraphs.

Values run_cond(const Subgraphs& graphs, const Values& in, const RunContext& context) {
  return graphs.at(is_true(in.at(0)) ? 0 : 1)->run(flattened(in, 1), context);
}

Values run_while(const Subgraphs& graphs, const Values& in, const RunContext& context) {
  Values carried = flattened(in, 0, 1);
  const Values extra = flattened(in, 1);
  while (is_true(graphs.at(0)->run(joined(carried, extra), context).at(0)))
    carried = graphs.at(1)->run(joined(carried, extra), context);
  return carried;
}

Values run_map(const Subgraphs& graphs, const Values& in, const RunContext& context) {
  const Values mapped = flattened(in, 0, 1);
  const Values extra = flattened(in, 1);
  Columns columns;
  for (int64_t row = 0; row < mapped.at(0).toTensor().size(0); ++row)
    add_row(columns, graphs.at(0)->run(joined(row_of(mapped, row), extra), context));
  return stacked(columns);
}

/// Carries values through the rows of some tensors, and stacks what else each row gives.
Values run_scan(const Subgraphs& graphs, const Values& in, const RunContext& context) {
  Values carried = flattened(in, 0, 1);
  const Values scanned = flattened(in, 1, 2);
  const Values extra = flattened(in, 2);
  const int64_t rows = scanned.at(0).toTensor().size(0);
  if (rows == 0) throw std::runtime_error("a scan has no rows");
  Columns columns;
  for (int64_t row = 0; row < rows; ++row) {
    const Values results = graphs.at(0)->run(joined(joined(carried, row_of(scanned, row)), extra), context);
    add_row(columns, flattened(results, carried.size()));
    carried = flattened(results, 0, carried.size());
  }
  return joined(carried, stacked(columns));
}

/// The first argument is the subgraph's name.
Values run_named(const Subgraphs& graphs, const Values& in, const RunContext& context) {
  return graphs.at(0)->run(flattened(in, 1), context);
}

Values run_method(const Subgraphs& /*graphs*/, const Values& in, const RunContext& /*context*/) {
  Values stack = in;
  stack.erase(stack.begin() + 1);
  return {in.at(0).toObject()->type()->getMethod(in.at(1).toStringRef())(std::move(stack))};
}

}  // namespace

Action under_autocast(const std::vector<Operand>& settings, Action action) {
  return [device = c10::Device(settings.at(0).constant.toStringRef()).type(), dtype = settings.at(1).constant,
          is_enabled = settings.at(2).constant.toBool(),
          action = std::move(action)](Values& stack, const RunContext& context) {
    const AutocastScope scope(device, dtype, is_enabled);
    action(stack, context);
  };
}

bool bind_higher_order(Graph& graph, const Json& inputs, Instruction& instruction, std::set<std::string>& missing) {
  static const std::unordered_map<std::string, Values (*)(const Subgraphs&, const Values&, const RunContext&)> runners =
      {{"cond", run_cond}, {"while_loop", run_while},      {"map_impl", run_map},
       {"scan", run_scan}, {"invoke_subgraph", run_named}, {"call_torchbind", run_method}};
  const std::string name = instruction.target.substr(instruction.target.find('.') + 1);
  const auto runner = runners.find(name);
  if (runner == runners.end()) return false;
  Subgraphs graphs;
  for (const Json& input : inputs) {
    const Json& argument = input.at("arg");
    if (argument.contains("as_graph")) {
      graphs.push_back(std::make_shared<Graph>(argument.front().at("graph"), std::set<std::string>(), missing));
    } else {
      instruction.operands.push_back(graph.operand_for(argument, c10::AnyType::get()));
    }
  }
  instruction.has_subgraph = !graphs.empty();
  instruction.action = [graphs, run = runner->second](Values& stack, const RunContext& context) {
    stack = run(graphs, stack, context);
  };
  return true;
}

}  // namespace pt2kit::plugin
