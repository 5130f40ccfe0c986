#include "lib/fill/inputs.h"

#include "formats/checkpoint/safetensors.h"
#include "formats/io/sniff.h"
#include "formats/pt2/graph/program_text.h"
#include "formats/support/text.h"

namespace pt2kit {
namespace {

void check_same_nesting(const SampleInputs& saved, const SampleInputs& given, const std::string& file) {
  const auto paths = [](const SampleInputs& inputs) {
    std::vector<std::string> all;
    for (size_t i = 0; i < inputs.count(); ++i)
      all.push_back((inputs.path(i).starts_with('0') ? "args" : "kwargs") + inputs.path(i).substr(1));
    return all;
  };
  if (!saved.is_plain() || paths(saved) == paths(given)) return;
  refuse("{}: expected tensors at {}, in that order; found {}", file, printable(join(paths(saved), ", ")),
         printable(join(paths(given), ", ")));
}

std::optional<SampleInputs> replaced_inputs(const Archive& archive, const Model& model, const Bytes& file) {
  const std::vector<InputPort> ports = input_ports(*model.program);
  std::optional<SampleInputs> inputs;
  if (looks_like_safetensors(file_start(*file))) {
    inputs = saved_inputs(archive, model);
    if (!inputs)
      refuse("{} saved no sample inputs to take their nesting from; give --inputs a torch.save of (args, kwargs)",
             archive.name);
    const bool are_in_order = inputs->is_plain() && inputs->count() == ports.size();
    const std::vector<Tensor> tensors =
        read_numbered_tensors(file, std::span(ports).first(are_in_order ? ports.size() : 0));
    if (tensors.size() != inputs->count())
      refuse("{} holds {}, but the model takes {}", file->name(), counted(tensors.size(), "tensor"), inputs->count());
    for (size_t i = 0; i < tensors.size(); ++i) inputs->set_values(i, tensors[i]);
  } else {
    inputs.emplace(file);
    if (const auto saved = saved_inputs(archive, model)) check_same_nesting(*saved, *inputs, file->name());
  }
  if (inputs->count() < ports.size())
    refuse("{} holds {}, but the model takes {}", file->name(), counted(inputs->count(), "tensor"), ports.size());
  std::vector<GivenInput> given;
  for (size_t i = 0; i < inputs->count(); ++i) {
    if (!inputs->has_data(i)) refuse("{}: input {} has no data", file->name(), i);
    // A registered container may hold more tensors than it flattens to, and then positions say nothing.
    if (inputs->count() != ports.size() && !inputs->is_plain()) continue;
    if (i >= ports.size())
      refuse("{} holds {}, but the model takes {}", file->name(), counted(inputs->count(), "tensor"), ports.size());
    given.push_back({inputs->meta(i).dtype, inputs->meta(i).layout.shape});
  }
  if (inputs->is_plain()) in_context(file->name(), [&] { fit_inputs(ports, given); });
  return inputs;
}

}  // namespace

std::optional<SampleInputs> saved_inputs(const Archive& archive, const Model& model) {
  const auto index = archive.container.find(model.inputs_entry);
  if (!index || archive.container.entries[*index].bytes->size() == 0) return std::nullopt;
  return SampleInputs(archive.container.entries[*index].bytes);
}

void check_same_constants(const SampleInputs& saved, const SampleInputs& given, const std::string& file) {
  for (const auto& [path, value] : given.constants()) {
    const auto exported = saved.constants().find(path);
    if (!saved.is_plain() || exported == saved.constants().end() || exported->second == value) continue;
    refuse("{}: {}{} is {}, but the graph was exported for {}, and only its tensors can be given anew", file,
           path.starts_with('0') ? "args" : "kwargs", printable(path.substr(1)), printable(value),
           printable(exported->second));
  }
}

PreparedInputs prepare_inputs(const Archive& archive, const Model& model, const Placement& placement,
                              const GraphRewrite& graph, const Bytes& replacement) {
  PreparedInputs prepared{!replacement ? saved_inputs(archive, model) : replaced_inputs(archive, model, replacement),
                          !replacement && archive.provenance.stand_in_inputs.contains(model.name)};
  if (!prepared.inputs) return prepared;
  SampleInputs& inputs = *prepared.inputs;
  const std::vector<size_t> ports = values_in(model.program->user_inputs);
  const auto port_device = [&](size_t port) { return graph.device_of(port); };
  const bool on_one_device =
      std::ranges::all_of(ports, [&](size_t port) { return port_device(port) == port_device(ports[0]); });
  for (size_t i = 0; i < inputs.count(); ++i) {
    const bool has_port = !ports.empty() && (inputs.count() == ports.size() || on_one_device);
    inputs.set_device(
        i, has_port ? port_device(ports[std::min(i, ports.size() - 1)]) : placement.of_saved(inputs.meta(i).device));
  }
  for (size_t i = 0; i < inputs.count(); ++i) {
    if (inputs.has_data(i)) continue;
    inputs.set_zeros(i);
    prepared.are_stand_ins = true;
  }
  return prepared;
}

std::vector<Tensor> read_numbered_tensors(const Bytes& file, std::span<const InputPort> ports) {
  const TensorSet set = read_safetensors(file);
  const size_t count = ports.empty() ? set.tensors.size() : ports.size();
  std::map<std::string, size_t> positions;
  std::vector<std::string> names;
  for (size_t i = 0; i < count; ++i) {
    positions.emplace(std::to_string(i), i);
    // Export writes an argument's name in lower case.
    if (!ports.empty()) positions.emplace(lower_case(names.emplace_back(ports[i].name)), i);
  }
  const std::string expected =
      ports.empty() ? fmt::format("0 to {}", count - 1) : printable(join(names, ", ")) + ", or numbered from 0";
  std::map<size_t, Tensor> found;
  for (const NamedTensor& item : set.tensors) {
    const auto position = positions.find(lower_case(item.name));
    if (position == positions.end())
      refuse("{}: expected tensors named {}; found {}", file->name(), expected, printable(item.name));
    if (!item.unreadable.empty()) refuse("{}: tensor {} is {}", file->name(), item.name, item.unreadable);
    if (!found.emplace(position->second, item.tensor).second)
      refuse("{}: it gives input {} twice", file->name(), position->second);
  }
  std::vector<Tensor> tensors;
  for (size_t i = 0; i < count; ++i) {
    if (!found.contains(i))
      refuse("{} holds {}, but the model takes {}; {} is missing", file->name(), counted(found.size(), "tensor"), count,
             printable(names.at(i)));
    tensors.push_back(found.at(i));
  }
  return tensors;
}

}  // namespace pt2kit
