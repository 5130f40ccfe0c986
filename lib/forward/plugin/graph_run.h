#pragma once

#include "graph.h"

namespace pt2kit::plugin {

/// One run of a graph, which can be taken an instruction at a time.
class GraphRun {
 public:
  GraphRun(const Graph& graph, Values inputs, const RunContext& context);

  /// The number of instructions that have run.
  size_t position() const { return position_; }
  void advance();
  /// A slot holds None before its value is made, and after the value's last use.
  const c10::IValue& slot(size_t index) const { return slots_[index]; }
  /// Runs what is left, and returns the outputs with lists flattened.
  Values finish();

 private:
  void perform(const Instruction& instruction);
  void store(const std::vector<std::optional<size_t>>& places, Values& values);

  const Graph& graph_;
  RunContext context_;
  size_t position_ = 0;
  Values slots_;
  Values stack_;
  Values results_;
};

}  // namespace pt2kit::plugin
