#include "formats/pt2/graph/program_text.h"

#include "formats/support/text.h"
#include "formats/torch/records.h"

namespace pt2kit {
namespace {

std::string enum_name(const Json& code, std::initializer_list<std::string_view> names) {
  const int64_t index = to_integer(code) - 1;
  return index >= 0 && index < std::ssize(names) ? std::string(names.begin()[index]) : dump_json(code);
}

std::string variant_text(const Json& json, std::string_view kind) {
  if (json.is_array()) {
    std::vector<std::string> items;
    for (const Json& item : json) items.push_back(variant_text(item, kind));
    return "[" + join(items, ", ") + "]";
  }
  if (kind == "as_none") return "None";
  if (kind == "as_device") return read_device(json).text();
  if (kind == "as_scalar_type") return schema_dtype_name(to_integer(json));
  if (kind == "as_memory_format")
    return enum_name(json, {"contiguous_format", "channels_last", "channels_last_3d", "preserve_format"});
  if (kind == "as_layout")
    return enum_name(json, {"sparse_coo", "sparse_csr", "sparse_csc", "sparse_bsr", "sparse_bsc", "mkldnn", "strided"});
  if (json.is_boolean()) return json.get<bool>() ? "True" : "False";
  if (json.is_string() && !kind.starts_with("as_string"))
    return std::string(bare_word(json).empty() ? to_text(json) : bare_word(json));
  if (!json.is_object()) return dump_json(json);
  if (const Json& name = member_or_null(json, "name"); name.is_string()) return to_text(name);
  if (json.size() == 1 && json.begin().key().starts_with("as_")) return variant_text(json.front(), json.begin().key());
  std::vector<std::string> fields;
  for (const auto& [key, value] : to_object(json)) fields.push_back(key + ": " + variant_text(value, ""));
  return "{" + join(fields, ", ") + "}";
}

/// Names what an argument defines, with the type of each tensor.
std::string definition_text(const Program& program, const Argument& argument) {
  if (argument.values.empty()) return argument_text(program, argument);
  std::vector<std::string> parts;
  for (const size_t value : argument.values) {
    parts.push_back(fmt::format("{}: {}[{}]", program.values[value].name, program.meta_of(value).dtype_name(),
                                join(symbolic_shape(program, value), ", ")));
  }
  return join(parts, ", ");
}

std::string node_text(const Program& program, const Node& node) {
  std::vector<std::string> outputs;
  std::vector<std::string> inputs;
  for (const Argument& output : node.outputs) outputs.push_back(definition_text(program, output));
  for (const Argument& input : node.inputs) {
    // Defaults are left out of the file, so only the names show which options these are.
    const bool named = !input.name.empty() && (input.is_keyword || (input.values.empty() && inputs.size() > 1));
    inputs.push_back((named ? std::string(input.name) + "=" : "") + argument_text(program, input));
  }
  return fmt::format("{}{}{}({})", join(outputs, ", "), outputs.empty() ? "" : " = ", node.target, join(inputs, ", "));
}

}  // namespace

std::vector<std::string> symbolic_shape(const Program& program, size_t value) {
  return reading_json(program.name, [&] {
    std::vector<std::string> sizes;
    for (const Json& size : program.values[value].type->record.at("sizes")) sizes.push_back(size_text(size));
    return sizes;
  });
}

std::vector<std::string> symbol_ranges(const Program& program) {
  return reading_json(program.name, [&] {
    std::vector<std::string> ranges;
    for (const auto& [symbol, range] : to_object(program.range_constraints)) {
      const Json& low = range.at("min_val");
      const Json& high = range.at("max_val");
      ranges.push_back((low.is_null() ? "" : dump_json(low) + " <= ") + symbol +
                       (high.is_null() ? "" : " <= " + dump_json(high)));
    }
    return ranges;
  });
}

std::vector<InputPort> input_ports(const Program& program) {
  std::vector<InputPort> ports;
  for (const size_t value : values_in(program.user_inputs)) {
    InputPort& port =
        ports.emplace_back(InputPort{std::string(program.values[value].name), program.meta_of(value).dtype_name()});
    for (const std::string& text : symbolic_shape(program, value)) {
      const auto bound = [&](const char* key, int64_t otherwise) {
        const Json& number = member_or_null(member_or_null(program.range_constraints, text), key);
        return number.is_number_integer() ? number.get<int64_t>() : otherwise;
      };
      port.sizes.push_back({text, bound("min_val", 0), bound("max_val", INT64_MAX)});
    }
  }
  return ports;
}

std::string argument_text(const Program& program, const Argument& argument) {
  if (argument.subgraph) return std::string(program.graphs[*argument.subgraph].name);
  if (argument.literal == nullptr)
    return argument.values.empty() ? "?" : std::string(program.values[argument.values[0]].name);
  return reading_json(program.name, [&] {
    return variant_text(parse_json(argument.literal->text, "an argument"), argument.literal->kind);
  });
}

std::vector<std::string> graph_listing(const Program& program, const Graph& graph) {
  std::unordered_map<size_t, std::string_view> weight_names;
  if (&graph == &program.graphs.front()) {
    for (const auto& [name, weight] : program.weights) weight_names.emplace(weight.value, name);
  }
  std::vector<std::string> lines;
  for (const Argument& input : graph.inputs) {
    const auto weight = input.values.empty() ? weight_names.end() : weight_names.find(input.values[0]);
    lines.push_back(definition_text(program, input) +
                    (weight == weight_names.end() ? " = input" : fmt::format(" = weight {}", weight->second)));
  }
  for (const Node& node : graph.nodes) lines.push_back(node_text(program, node));
  std::vector<std::string> outputs;
  for (const Argument& output : graph.outputs) outputs.push_back(argument_text(program, output));
  lines.push_back("return " + join(outputs, ", "));
  return lines;
}

}  // namespace pt2kit
