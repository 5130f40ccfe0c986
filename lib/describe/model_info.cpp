#include "lib/describe/model_info.h"

#include "formats/pt2/graph/program_text.h"
#include "formats/support/text.h"
#include "lib/fill/inputs.h"

namespace pt2kit {
namespace {

std::vector<PortInfo> describe_ports(const Program& program, const std::vector<Argument>& arguments) {
  std::vector<PortInfo> ports;
  for (const Argument& argument : arguments) {
    if (argument.values.empty())
      ports.push_back({.name = std::string(argument.name), .value = argument_text(program, argument)});
    for (const size_t value : argument.values) {
      ports.push_back({.name = std::string(program.values[value].name),
                       .dtype = program.meta_of(value).dtype_name(),
                       .shape = symbolic_shape(program, value),
                       .device = program.values[value].device().text()});
    }
  }
  return ports;
}

void describe_program(const Program& program, bool with_graph, ModelInfo& info) {
  info.torch_version = program.torch_version;
  info.schema_version = fmt::format("{}.{}", program.schema_major, program.schema_minor);
  info.inputs = describe_ports(program, program.user_inputs);
  info.outputs = describe_ports(program, program.user_outputs);
  info.symbols = symbol_ranges(program);
  std::set<std::string> devices;
  for (const ValueType& type : program.types) devices.insert(type.device.text());
  info.devices.assign(devices.begin(), devices.end());
  for (const Graph& graph : program.graphs) {
    info.node_count += graph.nodes.size();
    for (const Node& node : graph.nodes) ++info.operators[std::string(node.target)];
    if (with_graph) info.graphs.push_back({std::string(graph.name), graph_listing(program, graph)});
  }
}

void describe_compiled(const Model& model, const CompiledCode& code, ModelInfo& info) {
  const auto metadata = [&](const std::string& key) {
    return code.metadata.contains(key) ? code.metadata.at(key) : "";
  };
  std::vector<std::string> target;
  if (!metadata("AOTI_COMPUTE_CAPABILITY").empty())
    target.push_back((code.device == "cuda" ? "sm_" : "") + metadata("AOTI_COMPUTE_CAPABILITY"));
  if (!metadata("AOTI_MACHINE").empty()) target.push_back(metadata("AOTI_MACHINE"));
  if (const std::string isa = metadata("AOTI_CPU_ISA"); !isa.empty() && code.device == "cpu")
    target.push_back(isa == "INVALID_VEC_ISA" ? "no vector extension" : isa);
  const bool only_pickles = !code.weight_locations.empty() && !code.loads_own_weights();
  CompiledInfo& compiled = info.compiled.emplace(
      CompiledInfo{.device = code.device,
                   .target = join(target, ", "),
                   .loader = only_pickles ? "load_pt2(..., load_weights_from_disk=True)"
                                          : "torch._inductor.aoti_load_package or AOTIModelPackageLoader"});
  for (const CompiledCode::WeightLocation view : code.weight_locations)
    compiled.weight_homes.emplace_back(std::array{"library", "appended", "blob", "pickles"}[static_cast<size_t>(view)]);
  if (model.program) return;
  info.devices = {code.device};
  for (const std::string& name : code.inputs) info.inputs.push_back({.name = name});
  for (const std::string& name : code.outputs) info.outputs.push_back({.name = name});
}

std::string state_of_inputs(const Archive& archive, const Model& model, std::vector<std::string>& warnings) {
  if (archive.provenance.stand_in_inputs.contains(model.name)) return "stand-ins";
  try {
    const auto inputs = saved_inputs(archive, model);
    if (!inputs) return "none";
    for (size_t i = 0; i < inputs->count(); ++i) {
      if (!inputs->has_data(i)) return "no data";
    }
    return "saved";
  } catch (const Error& error) {
    warnings.emplace_back(error.what());
    return "unreadable";
  }
}

std::string note_on(const LogicalWeights& logical, WeightId id) {
  const Weight& weight = logical.target().at(id);
  if (!weight.meta.opaque.empty()) return weight.meta.opaque;
  if (weight.takers == Weight::Takers::graph_only) return "not a weight of the compiled code";
  if (weight.is_missing() && !weight.meta.device.is_meta() && weight.takers != Weight::Takers::code_only)
    return "PyTorch loads it as zeros";
  if (logical.quantized().holder_of(id) != nullptr) return {};
  if (const std::string scale = is_narrow(weight.meta.dtype) ? logical.scale_of(id) : ""; !scale.empty())
    return "codes for the scale " + scale;
  return logical.use_of(id) == Use::unread && !weight.is_missing() ? "the graph never reads it" : "";
}

}  // namespace

void describe_weights(const Archive& archive, const LogicalWeights& logical, size_t index, ModelInfo& info) {
  const Model& model = archive.models[index];
  std::unordered_map<size_t, std::string_view> first_user;
  for (const Weight& weight : model.weights) {
    TensorInfo& tensor = info.tensors.emplace_back();
    tensor.name = weight.name;
    tensor.kind = weight.kind == WeightKind::parameter ? "parameter"
                  : weight.kind == WeightKind::buffer  ? "buffer"
                                                       : "constant";
    tensor.dtype = weight.meta.dtype_name();
    tensor.shape = weight.meta.layout.shape;
    tensor.strides = weight.meta.layout.strides;
    tensor.device = weight.meta.device.text();
    tensor.bytes = weight.meta.unknown_dtype.empty() ? weight.byte_count() : total_size(weight.raw);
    tensor.placeholder = weight.is_placeholder();
    tensor.note = note_on(logical, {index, info.tensors.size() - 1});
    for (const StorageView& view : weight.views)
      tensor.entries.push_back(archive.container.entries[archive.storages[view.storage].entry].name);
    if (weight.views.empty() || tensor.bytes == 0) {
      info.weight_bytes += tensor.bytes;
      continue;
    }
    const size_t storage = weight.views[0].storage;
    tensor.xl = archive.storages[storage].is_xl;
    const auto [first, is_first] = first_user.emplace(storage, weight.name);
    if (is_first) info.weight_bytes += archive.storages[storage].bytes->size();
    if (!is_first) tensor.shares_storage_with = first->second;
  }
}

ModelInfo describe_model(const Archive& archive, const Model& model, bool with_graph,
                         std::vector<std::string>& warnings) {
  ModelInfo info;
  info.name = model.name;
  info.sample_inputs = state_of_inputs(archive, model, warnings);
  if (model.program) describe_program(*model.program, with_graph, info);
  if (model.compiled) describe_compiled(model, *model.compiled, info);

  for (const std::string& name : model.unmatched_xl)
    warnings.push_back(fmt::format("the xl weight {} matches no placeholder", name));
  return info;
}

}  // namespace pt2kit
