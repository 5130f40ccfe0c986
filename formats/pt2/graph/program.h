#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <unordered_map>

#include "formats/tensor/tensor_meta.h"

namespace pt2kit {

// These index a program's JSON document and point into it, so that a rewrite keeps all that we do not understand.

/// A tensor that flows through a graph.
struct GraphValue {
  std::string_view name;
  Device device;
  size_t rank = 0;
  nlohmann::ordered_json* record = nullptr;
};

struct Argument {
  std::string_view name;
  bool is_keyword = false;
  nlohmann::ordered_json* record = nullptr;
  std::vector<size_t> values;    // The tensors that it names, as indices of `Program::values`.
  std::optional<Device> device;  // If it is a device, or autocast's device type.
  std::optional<size_t> subgraph;
  std::string_view called_operator;  // If it is an operator, for a wrapper to call.
};

struct Node {
  std::string_view target;  // Without "torch.ops.".
  std::string_view module;  // The path of the innermost module that it was traced in.
  std::vector<Argument> inputs;
  std::vector<Argument> outputs;
};

struct Graph {
  std::string_view name;
  std::vector<Argument> inputs;
  std::vector<Argument> outputs;
  std::vector<Node> nodes;
};

enum class WeightKind : uint8_t { parameter, buffer, constant };

struct GraphWeight {
  WeightKind kind;
  size_t value;
};

/// An exported program: `models/NAME.json`.
class Program {
 public:
  Program(std::string_view text, std::string name);
  Program(const Program&) = delete;
  Program& operator=(const Program&) = delete;
  ~Program() = default;

  const std::string& name() const { return name_; }
  const nlohmann::ordered_json& document() const { return *document_; }
  TensorMeta meta_of(size_t value) const;

  void set_device(size_t value, const Device& device);
  void set_device(Argument& argument, const Device& device);
  void clear_storage_offset(size_t value);
  bool is_changed() const { return changed_; }
  std::string text() const;

  std::deque<Graph> graphs;  // The main graph, then every subgraph.
  std::vector<GraphValue> values;
  std::unordered_map<std::string_view, GraphWeight> weights;
  std::vector<Argument> user_inputs;
  std::vector<Argument> user_outputs;
  bool mutates = false;  // Whether it writes to any tensor, which could be a buffer.
  std::string torch_version;
  int64_t schema_major = 0;
  int64_t schema_minor = 0;

 private:
  std::string name_;
  std::unique_ptr<nlohmann::ordered_json, void (*)(nlohmann::ordered_json*)> document_;
  bool changed_ = false;
};

/// The tensors that some arguments name, in order.
std::vector<size_t> values_in(std::span<const Argument> arguments);

/// Pairs of a tensor that a node takes and the same values elsewhere: an input of its subgraphs, or its own output if
/// it only copies.
std::vector<std::pair<size_t, size_t>> forwarded_values(const Program& program, const Node& node);

/// The weights whose values, perhaps by way of wrappers and copies, are an argument that `is_wanted` accepts.
std::vector<std::string_view> weights_feeding(const Program& program,
                                              const std::function<bool(const Node&, const Argument&)>& is_wanted);

/// The newest schema that this code was checked against. A newer minor version only adds to it.
constexpr int64_t kKnownSchemaMajor = 8;
constexpr int64_t kKnownSchemaMinor = 20;

}  // namespace pt2kit
