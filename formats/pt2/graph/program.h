#pragma once

#include <deque>
#include <memory_resource>
#include <set>
#include <unordered_map>

#include "formats/io/json.h"
#include "formats/tensor/tensor_meta.h"

namespace pt2kit {

/// What a graph says of a tensor. Values that it describes in the same words share one.
struct ValueType {
  Json record;
  size_t text_size = 0;
  Device device;
  size_t rank = 0;
};

/// A tensor that flows through a graph.
struct GraphValue {
  std::string_view name;
  const ValueType* type = nullptr;
  uint64_t text_offset = 0;  // The offset of the value's record in the file.

  const Device& device() const { return type->device; }
};

/// An argument other than a single tensor or a graph, as it is written. Equal arguments share one literal.
struct Literal {
  std::string_view kind;  // The kind is the schema's key, such as "as_ints".
  std::string_view text;
  std::optional<Device> device;  // The device, if the literal is a device or autocast's device type.
};

struct Argument {
  std::string_view name;
  std::span<const size_t> values;  // The tensors that the argument names, as indices of `Program::values`.
  const Literal* literal = nullptr;
  uint64_t text_offset = 0;  // The offset of the literal in the file.
  std::optional<uint32_t> subgraph;
  bool is_keyword = false;

  const Device* device() const { return literal != nullptr && literal->device ? &*literal->device : nullptr; }
};

struct Node {
  std::string_view target;  // The operator's name without "torch.ops.".
  std::string_view module;  // The path of the innermost module that the node was traced in.
  std::span<const Argument> inputs;
  std::span<const Argument> outputs;
  uint64_t text_offset = 0;  // The offset of the node in the file.
  uint64_t text_size = 0;
};

struct Graph {
  std::string_view name;
  std::span<const Argument> inputs;
  std::span<const Argument> outputs;
  std::deque<Node> nodes;
};

enum class WeightKind : uint8_t { parameter, buffer, constant };

struct GraphWeight {
  WeightKind kind;
  size_t value;
};

/// The parts of an exported program, `models/NAME.json`, that pt2kit needs. The rest stays in the file, which
/// `GraphRewrite` patches.
struct Program {
  std::string name;
  std::deque<Graph> graphs;  // The main graph, then every subgraph.
  std::deque<GraphValue> values;
  std::unordered_map<std::string_view, GraphWeight> weights;
  std::vector<Argument> user_inputs;
  std::vector<Argument> user_outputs;
  std::set<std::string_view> mutated_buffers;  // The buffers whose new values are among the program's outputs.
  std::set<std::string_view> operators;        // Those of the nodes, and those that wrappers call.
  Json range_constraints;
  std::string nesting;  // The nesting of the inputs and outputs, as text to compare.
  std::string torch_version;
  int64_t schema_major = 0;
  int64_t schema_minor = 0;

  // The memory that the views and pointers above refer to.
  std::pmr::monotonic_buffer_resource arena;
  std::deque<ValueType> types;
  std::deque<Literal> literals;

  TensorMeta meta_of(size_t value) const;
};

/// Reads a program in one pass, and checks `crc` on the way.
std::shared_ptr<const Program> read_program(const ByteSource& bytes, std::optional<uint32_t> crc);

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
