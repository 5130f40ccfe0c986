#include <map>
#include <unordered_set>
#include <utility>

#include "formats/io/json_stream.h"
#include "formats/pt2/graph/operators.h"
#include "formats/pt2/graph/program.h"
#include "formats/torch/records.h"

namespace pt2kit {
namespace {

constexpr size_t kUndescribed = SIZE_MAX;

std::string_view operator_name(std::string_view target) {
  constexpr std::string_view kPrefix = "torch.ops.";
  return target.substr(target.starts_with(kPrefix) ? kPrefix.size() : 0);
}

/// The stack reads "key,path,class;key,path,class", innermost last.
std::string_view innermost_module(std::string_view stack) {
  const std::string_view frame = stack.substr(stack.rfind(';') + 1);
  const size_t end = frame.rfind(',');
  const size_t start = frame.substr(0, end).rfind(',');
  return start == std::string_view::npos ? std::string_view() : frame.substr(start + 1, end - start - 1);
}

void read_schema_version(JsonStream& json, Program& program) {
  const Json version = read_json(json);
  program.schema_major = to_integer(member_or_null(version, "major"));
  program.schema_minor = to_integer(member_or_null(version, "minor"));
  if (program.schema_major > kKnownSchemaMajor) {
    fail_invalid("the graph has schema version {}.{}, and this pt2kit knows versions up to {}.x; upgrade pt2kit",
                 program.schema_major, program.schema_minor, kKnownSchemaMajor);
  }
}

/// The names of one graph's tensors. A graph describes its tensors after its nodes, so arguments first hold the numbers
/// that names get here, and `resolve` then replaces the numbers with values.
struct Scope {
  std::pmr::monotonic_buffer_resource memory;
  std::pmr::unordered_map<std::string_view, size_t> numbers{&memory};
  // The name of each number.
  std::vector<std::string_view> names;
  std::vector<size_t> values;
  size_t last_mentioned = 0;

  void resolve(std::span<const Argument> arguments) const {
    for (const Argument& argument : arguments) {
      auto* slots = const_cast<size_t*>(argument.values.data());
      size_t count = 0;
      for (const size_t number : argument.values) {
        if (values[number] != kUndescribed) slots[count++] = values[number];
      }
      const_cast<Argument&>(argument).values = {slots, count};
    }
  }

  void resolve(const Graph& graph) const {
    resolve(graph.inputs);
    resolve(graph.outputs);
    for (const Node& node : graph.nodes) {
      resolve(node.inputs);
      resolve(node.outputs);
    }
  }
};

class ProgramReader {
 public:
  ProgramReader(JsonStream& json, Program& program) : json_(json), program_(program) {}

  void read() {
    json_.fields({"graph_module", "schema_version"}, {"range_constraints", "torch_version"}, [&](std::string_view key) {
      if (key == "graph_module") return read_module();
      if (key == "schema_version") return read_schema_version(json_, program_);
      Json value = read_json(json_);
      if (key == "range_constraints")
        program_.range_constraints = std::move(value);
      else if (value.is_string())
        program_.torch_version = to_text(value);
    });
    program_.operators.merge(wrapped_operators_);
  }

  /// The graph inputs that have the name of an earlier one.
  std::vector<std::pair<std::string_view, size_t>> repeated_weights;

 private:
  template <typename T>
  std::span<const T> keep(std::span<const T> items) {
    T* copy = std::pmr::polymorphic_allocator<T>(&program_.arena).allocate(items.size());
    std::uninitialized_copy(items.begin(), items.end(), copy);
    return {copy, items.size()};
  }
  std::string_view keep(std::string_view text) { return {keep(std::span(text)).data(), text.size()}; }

  /// Returns one shared copy of a text that many nodes repeat.
  std::string_view share(std::string_view text) {
    const auto known = texts_.find(text);
    return known != texts_.end() ? *known : *texts_.insert(keep(text)).first;
  }

  size_t mention(std::string_view name, Scope& scope) {
    // A node mostly reads the result before it, and values are described in order. A large table is slow to search.
    for (const size_t guess : {scope.last_mentioned, scope.last_mentioned + 1, scope.names.size() - 1}) {
      if (guess < scope.names.size() && scope.names[guess] == name) return scope.last_mentioned = guess;
    }
    if (const auto known = scope.numbers.find(name); known != scope.numbers.end())
      return scope.last_mentioned = known->second;
    scope.values.push_back(kUndescribed);
    scope.numbers.emplace(scope.names.emplace_back(keep(name)), scope.numbers.size());
    return scope.last_mentioned = scope.names.size() - 1;
  }

  void read_module() {
    Scope scope;
    json_.fields({"graph", "signature"}, {"module_call_graph"}, [&](std::string_view key) {
      if (key == "graph") return read_graph(program_.graphs.emplace_back(), scope);
      if (key == "module_call_graph") return read_nesting();
      json_.fields({"input_specs", "output_specs"}, {}, [&](std::string_view list) {
        json_.items([&] { list == "input_specs" ? read_input_spec(scope) : read_output_spec(scope); });
      });
    });
    scope.resolve(program_.graphs.front());
    scope.resolve(program_.user_inputs);
    scope.resolve(program_.user_outputs);
    for (auto& [name, weight] : program_.weights) {
      weight.value = scope.values[weight.value];
      if (weight.value == kUndescribed) fail_invalid("the graph does not describe its input {}", printable(name));
    }
  }

  /// The first entry is the model itself.
  void read_nesting() {
    if (json_.peek() != '[') return void(json_.raw());
    json_.items([&] {
      if (!program_.nesting.empty()) return void(json_.raw());
      const Json signature = member_or_null(read_json(json_), "signature");
      program_.nesting =
          dump_json(member_or_null(signature, "in_spec")) + dump_json(member_or_null(signature, "out_spec"));
    });
  }

  void read_graph(Graph& graph, Scope& scope) {
    json_.fields({"inputs", "outputs", "nodes", "tensor_values"}, {}, [&](std::string_view key) {
      if (key == "nodes") return json_.items([&] { graph.nodes.push_back(read_node(scope)); });
      if (key == "tensor_values") return json_.members([&](std::string_view name) { read_value(name, scope); });
      (key == "inputs" ? graph.inputs : graph.outputs) = read_list([&] { return read_argument(scope); });
    });
  }

  void read_value(std::string_view given_name, Scope& scope) {
    const size_t number = mention(given_name, scope);
    const std::string_view name = scope.names[number];
    if (std::exchange(scope.values[number], program_.values.size()) != kUndescribed)
      JsonStream::fail_repeated_key(name);
    const uint64_t offset = json_.offset();
    const std::string_view text = share(json_.raw());
    const ValueType*& type = types_[text.data()];
    if (type == nullptr) {
      ValueType& added = program_.types.emplace_back();
      added.record = parse_json(text, printable(name));
      added.text_size = text.size();
      added.device = reading_json(printable(name), [&] { return read_device(added.record.at("device")); });
      added.rank = to_array(member_or_null(added.record, "sizes")).size();
      type = &added;
    }
    program_.values.push_back({name, type, offset});
  }

  /// Lists nest by way of subgraphs, so all use one stack.
  template <typename Read>
  std::span<const Argument> read_list(const Read& read) {
    const size_t first = stack_.size();
    json_.items([&] { stack_.push_back(read()); });
    const auto list = keep(std::span<const Argument>(stack_).subspan(first));
    stack_.resize(first);
    return list;
  }

  Node read_node(Scope& scope) {
    Node node{.text_offset = json_.offset()};
    json_.fields({"target", "inputs", "outputs"}, {"metadata"}, [&](std::string_view key) {
      if (key == "target") node.target = share(operator_name(json_.text()));
      if (key == "inputs") node.inputs = read_list([&] { return read_named_argument(scope); });
      if (key == "outputs") node.outputs = read_list([&] { return read_argument(scope); });
      if (key == "metadata") node.module = read_module_path();
    });
    node.text_size = json_.position() - node.text_offset;
    program_.operators.insert(node.target);
    if (!node.inputs.empty() &&
        (node.target == "higher_order.wrap_with_autocast" || node.target.ends_with("._enter_autocast")))
      set_device_type(const_cast<Argument&>(node.inputs[0]));
    return node;
  }

  void set_device_type(Argument& argument) {
    if (argument.literal == nullptr || argument.literal->kind != "as_string") fail_invalid("autocast names no device");
    Literal& own = program_.literals.emplace_back(*argument.literal);
    own.device = Device{to_text(parse_json(own.text, "autocast"))};
    argument.literal = &own;
  }

  std::string_view read_module_path() {
    std::string_view path;
    if (json_.peek() != '{') {
      json_.raw();
      return path;
    }
    json_.fields({}, {"nn_module_stack"}, [&](std::string_view /*key*/) {
      if (json_.peek() != '"') return void(json_.raw());
      path = share(innermost_module(json_.text()));
    });
    return path;
  }

  Argument read_named_argument(Scope& scope) {
    constexpr std::string_view kKeywordKind = "2";
    Argument argument;
    json_.fields({"name", "arg"}, {"kind"}, [&](std::string_view key) {
      if (key == "name") argument.name = share(json_.text());
      if (key == "arg") read_into(argument, scope);
      if (key == "kind") argument.is_keyword = json_.raw() == kKeywordKind;
    });
    return argument;
  }

  Argument read_argument(Scope& scope) {
    Argument argument;
    read_into(argument, scope);
    return argument;
  }

  /// The schema's unions are objects with one key.
  template <typename Take>
  void read_union(const Take& take) {
    bool is_empty = true;
    json_.members([&](std::string_view kind) {
      if (std::exchange(is_empty, false)) {
        take(kind);
      } else {
        json_.raw();
      }
    });
    if (is_empty) fail_invalid("an argument is empty");
  }

  void read_into(Argument& argument, Scope& scope) {
    read_union([&](std::string_view kind) {
      if (kind == "as_graph") return read_subgraph(argument);
      if (kind != "as_tensor") return read_literal(share(kind), argument, scope);
      const size_t number = read_tensor_name(scope);
      argument.values = keep(std::span(&number, 1));
    });
  }

  size_t read_tensor_name(Scope& scope) {
    size_t number = 0;
    json_.fields({"name"}, {}, [&](std::string_view /*key*/) { number = mention(json_.text(), scope); });
    return number;
  }

  void read_subgraph(Argument& argument) {
    argument.subgraph = program_.graphs.size();
    Graph& graph = program_.graphs.emplace_back();
    Scope scope;
    json_.fields({"name", "graph"}, {}, [&](std::string_view key) {
      if (key == "graph") return read_graph(graph, scope);
      graph.name = keep(json_.text());
    });
    scope.resolve(graph);
  }

  void read_literal(std::string_view kind, Argument& argument, Scope& scope) {
    argument.text_offset = json_.offset();
    const std::string_view text = share(json_.raw());
    const Literal*& literal = literals_[{kind.data(), text.data()}];
    if (literal == nullptr) {
      Literal& added = program_.literals.emplace_back(Literal{kind, text});
      if (kind == "as_device") added.device = reading_json(kind, [&] { return read_device(parse_json(text, kind)); });
      if (kind == "as_operator") wrapped_operators_.insert(share(operator_name(to_text(parse_json(text, kind)))));
      literal = &added;
    }
    argument.literal = literal;
    if (kind.find("tensor") == std::string_view::npos && kind != "as_string_to_argument") return;
    std::vector<size_t> numbers;
    collect_tensors(parse_json(text, kind), scope, numbers);
    argument.values = keep(std::span<const size_t>(numbers));
  }

  /// Lists and optionals nest in several ways, and a tensor is always {"name": ...} at the bottom.
  void collect_tensors(const Json& json, Scope& scope, std::vector<size_t>& numbers) {
    if (const Json& name = member_or_null(json, "name"); name.is_string()) {
      numbers.push_back(mention(to_text(name), scope));
    } else if (json.is_structured()) {
      for (const Json& item : json) collect_tensors(item, scope, numbers);
    }
  }

  void read_port(std::vector<Argument>& ports, Scope& scope) {
    json_.fields({"arg"}, {}, [&](std::string_view /*key*/) { ports.push_back(read_argument(scope)); });
  }

  void read_input_spec(Scope& scope) {
    read_union([&](std::string_view kind) {
      if (kind == "user_input") return read_port(program_.user_inputs, scope);
      if (kind == "constant_input") return read_constant_input(scope);
      if (kind == "parameter") return read_weight(WeightKind::parameter, "parameter_name", scope);
      if (kind == "buffer") return read_weight(WeightKind::buffer, "buffer_name", scope);
      if (kind == "tensor_constant") return read_weight(WeightKind::constant, "tensor_constant_name", scope);
      json_.raw();
    });
  }

  void read_constant_input(Scope& scope) {
    Argument argument;
    json_.fields({"name", "value"}, {}, [&](std::string_view key) {
      if (key == "value") return read_into(argument, scope);
      argument.name = keep(json_.text());
    });
    program_.user_inputs.push_back(argument);
  }

  void read_weight(WeightKind kind, std::string_view name_key, Scope& scope) {
    std::string_view name;
    size_t number = 0;
    json_.fields({"arg", name_key}, {}, [&](std::string_view key) {
      if (key == "arg") number = read_tensor_name(scope);
      if (key == name_key) name = keep(json_.text());
    });
    if (!program_.weights.emplace(name, GraphWeight{kind, number}).second) repeated_weights.emplace_back(name, number);
  }

  void read_output_spec(Scope& scope) {
    read_union([&](std::string_view kind) {
      if (kind == "user_output") return read_port(program_.user_outputs, scope);
      if (kind != "buffer_mutation") return void(json_.raw());
      json_.fields({"buffer_name"}, {},
                   [&](std::string_view /*key*/) { program_.mutated_buffers.insert(keep(json_.text())); });
    });
  }

  JsonStream& json_;
  Program& program_;
  std::vector<Argument> stack_;
  std::unordered_set<std::string_view> texts_;
  // The types are keyed by the addresses of their shared texts.
  std::unordered_map<const char*, const ValueType*> types_;
  std::map<std::pair<const char*, const char*>, const Literal*> literals_;
  std::set<std::string_view> wrapped_operators_;
};

/// PyTorch 2.6 and 2.7 give every input of a tie the same name, and the graph reads only one of them.
void prefer_read_inputs(Program& program, const std::vector<std::pair<std::string_view, size_t>>& repeated) {
  const std::vector<bool> live = repeated.empty() ? std::vector<bool>() : live_values(program);
  for (const auto& [name, value] : repeated) {
    if (live[value]) program.weights.at(name).value = value;
  }
}

}  // namespace

std::shared_ptr<const Program> read_program(const ByteSource& bytes, std::optional<uint32_t> crc) {
  auto program = std::make_shared<Program>();
  program->name = bytes.name();
  try {
    JsonStream::read(bytes, crc, [&](JsonStream& json) {
      ProgramReader reader(json, *program);
      reader.read();
      prefer_read_inputs(*program, reader.repeated_weights);
    });
  } catch (const Error& error) {
    // The schema's version comes after the graph, and a newer version would explain the error.
    if (error.kind() != ErrorKind::invalid || program->schema_major != 0) throw;
    JsonStream::read(bytes, crc, [&](JsonStream& json) {
      json.fields({}, {"schema_version"}, [&](std::string_view /*key*/) { read_schema_version(json, *program); });
    });
    throw;
  }
  return program;
}

}  // namespace pt2kit
