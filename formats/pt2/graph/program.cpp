#include "formats/pt2/graph/program.h"

#include "formats/support/text.h"
#include "formats/torch/records.h"

namespace pt2kit {
namespace {

using ValueIndex = std::unordered_map<std::string_view, size_t>;

Json::array_t& mutable_array(Json& json) { return const_cast<Json::array_t&>(to_array(json)); }
Json::object_t& mutable_object(Json& json) { return const_cast<Json::object_t&>(to_object(json)); }

/// The schema's unions are objects with one key.
Json::object_t::value_type& variant_of(Json& json) {
  if (to_object(json).empty()) fail_invalid("an argument is empty");
  return mutable_object(json).front();
}

std::string_view operator_name(const Json& target) {
  constexpr std::string_view kPrefix = "torch.ops.";
  const std::string_view name = to_text(target);
  return name.substr(name.starts_with(kPrefix) ? kPrefix.size() : 0);
}

/// The stack reads "key,path,class;key,path,class", innermost last.
std::string_view innermost_module(const Json& node) {
  const Json& stack = member_or_null(member_or_null(node, "metadata"), "nn_module_stack");
  if (!stack.is_string()) return {};
  const std::string_view text = to_text(stack);
  const auto fields = split(text.substr(text.rfind(';') + 1), ',');
  return fields.size() < 3 ? std::string_view() : fields[fields.size() - 2];
}

class ProgramReader {
 public:
  explicit ProgramReader(Program& program) : program_(program) {}

  void read(Json& document) {
    Json& module = document.at("graph_module");
    const ValueIndex index = read_graph(module.at("graph"), "");
    for (Json& spec : mutable_array(module.at("signature").at("input_specs"))) read_input_spec(spec, index);
    for (Json& spec : mutable_array(module.at("signature").at("output_specs"))) {
      auto& [kind, body] = variant_of(spec);
      program_.mutates |= kind.ends_with("_mutation");
      if (kind == "user_output") program_.user_outputs.push_back(read_argument(body.at("arg"), index));
    }
  }

 private:
  ValueIndex read_graph(Json& record, std::string_view name) {
    Graph& graph = program_.graphs.emplace_back(Graph{name, {}, {}, {}});
    ValueIndex index;
    for (auto& [value_name, meta] : mutable_object(record.at("tensor_values"))) {
      index.emplace(value_name, program_.values.size());
      program_.values.push_back({value_name, read_device(meta.at("device")), to_array(meta.at("sizes")).size(), &meta});
    }
    for (Json& input : mutable_array(record.at("inputs"))) graph.inputs.push_back(read_argument(input, index));
    for (Json& node : mutable_array(record.at("nodes"))) graph.nodes.push_back(read_node(node, index));
    for (Json& output : mutable_array(record.at("outputs"))) graph.outputs.push_back(read_argument(output, index));
    return index;
  }

  Node read_node(Json& record, const ValueIndex& index) {
    constexpr int64_t kKeywordKind = 2;
    Node node{operator_name(record.at("target")), innermost_module(record), {}, {}};
    for (Json& input : mutable_array(record.at("inputs"))) {
      Argument& argument = node.inputs.emplace_back(read_argument(input.at("arg"), index));
      argument.name = to_text(input.at("name"));
      argument.is_keyword = member_or_null(input, "kind") == kKeywordKind;
    }
    for (Json& output : mutable_array(record.at("outputs"))) node.outputs.push_back(read_argument(output, index));
    program_.mutates |= node.target.find("_.") != std::string_view::npos && !node.target.starts_with("aten.detach_");
    const bool is_autocast =
        node.target == "higher_order.wrap_with_autocast" || node.target.ends_with("._enter_autocast");
    if (is_autocast && !node.inputs.empty())
      node.inputs[0].device = Device{to_text(node.inputs[0].record->at("as_string"))};
    return node;
  }

  Argument read_argument(Json& record, const ValueIndex& index) {
    Argument argument;
    argument.record = &record;
    auto& [kind, body] = variant_of(record);
    if (kind == "as_device") {
      argument.device = read_device(body);
    } else if (kind == "as_operator") {
      argument.called_operator = operator_name(body);
    } else if (kind == "as_graph") {
      argument.subgraph = program_.graphs.size();
      read_graph(body.at("graph"), to_text(body.at("name")));
    } else if (kind.find("tensor") != std::string::npos || kind == "as_string_to_argument") {
      collect_tensors(body, index, argument.values);
    }
    return argument;
  }

  /// Lists and optionals nest in several ways, and a tensor is always {"name": ...} at the bottom.
  static void collect_tensors(const Json& json, const ValueIndex& index, std::vector<size_t>& values) {
    if (const Json& name = member_or_null(json, "name"); name.is_string()) {
      if (const auto found = index.find(to_text(name)); found != index.end()) values.push_back(found->second);
    } else if (json.is_structured()) {
      for (const Json& item : json) collect_tensors(item, index, values);
    }
  }

  void read_input_spec(Json& spec, const ValueIndex& index) {
    auto& [kind, body] = variant_of(spec);
    if (kind == "user_input") return program_.user_inputs.push_back(read_argument(body.at("arg"), index));
    if (kind == "constant_input") {
      program_.user_inputs.push_back(read_argument(body.at("value"), index));
      program_.user_inputs.back().name = to_text(body.at("name"));
      return;
    }
    if (kind != "parameter" && kind != "buffer" && kind != "tensor_constant") return;
    const std::string& name = to_text(body.at(kind + "_name"));
    const auto value = index.find(to_text(body.at("arg").at("name")));
    if (value == index.end()) fail_invalid("the graph does not describe its input {}", printable(name));
    const WeightKind weight_kind = kind == "parameter" ? WeightKind::parameter
                                   : kind == "buffer"  ? WeightKind::buffer
                                                       : WeightKind::constant;
    program_.weights.emplace(name, GraphWeight{weight_kind, value->second});
  }

  Program& program_;
};

}  // namespace

Program::Program(std::string_view text, std::string name)
    : name_(std::move(name)), document_(new Json(parse_json(text, name_)), [](Json* json) { delete json; }) {
  reading_json(name_, [&] {
    schema_major = to_integer(document_->at("schema_version").at("major"));
    schema_minor = to_integer(document_->at("schema_version").at("minor"));
    if (schema_major > kKnownSchemaMajor) {
      fail_invalid("the graph has schema version {}.{}, and this pt2kit knows versions up to {}.x; upgrade pt2kit",
                   schema_major, schema_minor, kKnownSchemaMajor);
    }
    if (const Json& version = member_or_null(*document_, "torch_version"); version.is_string())
      torch_version = to_text(version);
    ProgramReader(*this).read(*document_);
  });
}

TensorMeta Program::meta_of(size_t value) const {
  return reading_json(name_, [&] { return read_tensor_meta(*values[value].record); });
}

void Program::set_device(size_t value, const Device& device) {
  changed_ |= write_device(values[value].record->at("device"), device);
  values[value].device = device;
}

void Program::set_device(Argument& argument, const Device& device) {
  Json& body = argument.record->front();
  if (body.is_object()) {
    changed_ |= write_device(body, device);
  } else if (body != device.type) {
    body = device.type;
    changed_ = true;
  }
  argument.device = device;
}

void Program::clear_storage_offset(size_t value) {
  if (meta_of(value).layout.offset == 0) return;
  values[value].record->at("storage_offset") = {{"as_int", 0}};
  changed_ = true;
}

std::vector<size_t> values_in(std::span<const Argument> arguments) {
  std::vector<size_t> values;
  for (const Argument& argument : arguments)
    values.insert(values.end(), argument.values.begin(), argument.values.end());
  return values;
}

std::vector<std::pair<size_t, size_t>> forwarded_values(const Program& program, const Node& node) {
  std::vector<std::pair<size_t, size_t>> pairs;
  for (const std::string_view copy :
       {"aten.detach.", "aten.detach_.", "aten.alias.", "aten.clone.", "aten.contiguous.", "aten.lift_fresh_copy."}) {
    if (!node.target.starts_with(copy)) continue;
    const std::vector<size_t> in = values_in(node.inputs);
    const std::vector<size_t> out = values_in(node.outputs);
    if (in.size() == 1 && out.size() == 1) pairs.emplace_back(in[0], out[0]);
  }
  // A subgraph's inputs are the tensors that follow it among the node's arguments.
  for (size_t i = 0; i < node.inputs.size(); ++i) {
    const std::optional<size_t>& subgraph = node.inputs[i].subgraph;
    if (!subgraph) continue;
    const std::vector<size_t> outer = values_in(std::span(node.inputs).subspan(i + 1));
    const std::vector<size_t> inner = values_in(program.graphs[*subgraph].inputs);
    for (size_t k = 0; outer.size() == inner.size() && k < outer.size(); ++k) pairs.emplace_back(outer[k], inner[k]);
  }
  return pairs;
}

std::vector<std::string_view> weights_feeding(const Program& program,
                                              const std::function<bool(const Node&, const Argument&)>& is_wanted) {
  std::vector<bool> feeds(program.values.size());
  // Backwards, so that what an operator says of its input reaches the weight in one pass.
  for (auto graph = program.graphs.rbegin(); graph != program.graphs.rend(); ++graph) {
    for (auto node = graph->nodes.rbegin(); node != graph->nodes.rend(); ++node) {
      for (const Argument& argument : node->inputs) {
        if (argument.values.size() == 1 && is_wanted(*node, argument)) feeds[argument.values[0]] = true;
      }
      for (const auto& [outer, inner] : forwarded_values(program, *node)) feeds[outer] = feeds[outer] || feeds[inner];
    }
  }
  std::vector<std::string_view> names;
  for (const auto& [name, weight] : program.weights) {
    if (feeds[weight.value]) names.push_back(name);
  }
  return names;
}

std::string Program::text() const { return dump_json(*document_); }

}  // namespace pt2kit
