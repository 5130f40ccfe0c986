#include "lib/plan/inputs.h"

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
  const std::vector<size_t> ports = values_in(model.program->user_inputs);
  std::optional<SampleInputs> inputs;
  if (looks_like_safetensors(file_start(*file))) {
    inputs = saved_inputs(archive, model);
    if (!inputs)
      refuse("{} saved no sample inputs to take their nesting from; give --inputs a torch.save of (args, kwargs)",
             archive.name);
    const std::vector<Tensor> tensors = read_numbered_tensors(file);
    if (tensors.size() != inputs->count())
      refuse("{} holds {}, but the model takes {}", file->name(), counted(tensors.size(), "tensor"), inputs->count());
    for (size_t i = 0; i < tensors.size(); ++i) inputs->set_values(i, tensors[i]);
  } else {
    inputs.emplace(file);
    if (const auto saved = saved_inputs(archive, model)) check_same_nesting(*saved, *inputs, file->name());
  }
  if (inputs->count() < ports.size())
    refuse("{} holds {}, but the model takes {}", file->name(), counted(inputs->count(), "tensor"), ports.size());
  for (size_t i = 0; i < inputs->count(); ++i) {
    if (!inputs->has_data(i)) refuse("{}: input {} has no data", file->name(), i);
    // A registered container may hold more tensors than it flattens to, and then positions say nothing.
    if (inputs->count() != ports.size() && !inputs->is_plain()) continue;
    if (i >= ports.size())
      refuse("{} holds {}, but the model takes {}", file->name(), counted(inputs->count(), "tensor"), ports.size());
    if (inputs->is_plain())
      in_context(file->name(),
                 [&] { check_input(*model.program, ports[i], inputs->meta(i).dtype, inputs->meta(i).layout.shape); });
  }
  return inputs;
}

}  // namespace

std::optional<SampleInputs> saved_inputs(const Archive& archive, const Model& model) {
  const auto index = archive.container.find(model.inputs_entry);
  if (!index || archive.container.entries[*index].bytes->size() == 0) return std::nullopt;
  return SampleInputs(archive.container.entries[*index].bytes);
}

PreparedInputs prepare_inputs(const Archive& archive, const Model& model, const Placement& placement,
                              const GraphRewrite& graph, const Bytes& replacement) {
  PreparedInputs prepared{!replacement ? saved_inputs(archive, model) : replaced_inputs(archive, model, replacement),
                          !replacement && archive.notes.stand_in_inputs.contains(model.name)};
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

std::vector<Tensor> read_numbered_tensors(const Bytes& file) {
  const TensorSet set = read_safetensors(file);
  std::vector<Tensor> tensors(set.tensors.size());
  for (const NamedTensor& item : set.tensors) {
    const int64_t position = parse_integer(item.name).value_or(-1);
    if (position < 0 || position >= std::ssize(tensors) || std::to_string(position) != item.name) {
      refuse("{}: expected tensors named 0 to {}, found {}", file->name(), tensors.size() - 1, printable(item.name));
    }
    if (!item.unreadable.empty()) refuse("{}: tensor {} is {}", file->name(), item.name, item.unreadable);
    tensors[static_cast<size_t>(position)] = item.tensor;
  }
  return tensors;
}

void check_input(const Program& program, size_t value, DType dtype, const Shape& shape) {
  const std::vector<std::string> sizes = symbolic_shape(program, value);
  const TensorMeta meta = program.meta_of(value);
  const auto fits = [&](const std::string& size, int64_t found) {
    if (const auto largest = largest_size(program, size); largest && found > *largest) {
      refuse("input {}: the size {} is past the largest that it was exported for, {}",
             printable(program.values[value].name), found, *largest);
    }
    return parse_integer(size).value_or(found) == found;
  };
  if (dtype != meta.dtype || !std::ranges::equal(sizes, shape, fits)) {
    refuse("input {}: expected {} [{}], found {} {}", printable(program.values[value].name), meta.dtype_name(),
           join(sizes, ", "), name_of(dtype), shape_text(shape));
  }
}

}  // namespace pt2kit
