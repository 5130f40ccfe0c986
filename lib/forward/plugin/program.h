#pragma once

#include "graph_run.h"

namespace pt2kit::plugin {

/// An exported program: its signature bound to weights and inputs.
class Program final : public ForwardModel {
 public:
  /// The input that the graph takes at one position.
  struct Source {
    std::string kind;  // The kind as the signature gives it: "parameter", "user_input" and so on.
    std::string name;
  };

  Program(const Json& module, const NamedValues& weights);

  Values run(const NodeObserver* observer) override;
  std::string output_spec() override { return output_spec_; }
  Program* as_program() override { return this; }

  const Graph& graph() const { return *graph_; }
  const std::vector<Source>& sources() const { return sources_; }
  /// A value for each source.
  Values arguments() const;
  GraphRun begin(const NodeObserver* observer = nullptr) const;
  /// Writes back what the graph mutates, and returns the user's outputs.
  Values finish(GraphRun& run) const;

 private:
  struct Output {
    bool is_answer;
    std::optional<size_t> mutates;
  };

  void add_input(const Json& spec, const Json& graph, const NamedValues& weights);
  void add_user_input(const Json& argument, const Json& graph);
  void add_output(const Json& spec);

  Values bound_;
  std::vector<Source> sources_;
  std::unordered_map<std::string, size_t> position_of_;
  std::set<std::string> weight_inputs_;
  std::vector<size_t> user_positions_;
  std::vector<Output> outputs_;
  std::string output_spec_;
  std::set<std::string> devices_;
  std::unique_ptr<Graph> graph_;
};

}  // namespace pt2kit::plugin
