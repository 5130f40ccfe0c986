#include "lib/forward/forward_inputs.h"

#include <algorithm>

#include "formats/checkpoint/safetensors.h"
#include "formats/io/sniff.h"
#include "formats/numeric/cast.h"
#include "formats/pt2/compiled/wrapper_inputs.h"
#include "formats/pt2/graph/program_text.h"
#include "formats/support/limits.h"
#include "formats/support/text.h"
#include "lib/fill/inputs.h"
#include "lib/forward/batch_size.h"

namespace pt2kit {
namespace {

HostTensor to_host(const Tensor& tensor) {
  if (tensor.byte_count() > limits::kJsonBytes)
    fail_invalid("an input of {} bytes is past the limit of {}", tensor.byte_count(), limits::kJsonBytes);
  HostTensor host{tensor.dtype, tensor.shape, std::string(tensor.byte_count(), '\0')};
  tensor.read({0, tensor.count()}, as_writable(host.data).data());
  return host;
}

std::string letters_of(std::string_view name) {
  std::string out;
  for (const char c : name) {
    if (std::isalnum(static_cast<unsigned char>(c)) != 0)
      out += static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  }
  return out;
}

/// Finds the pickled tensor for each input of the graph. Flattening a registered container is Python code that pt2kit
/// does not run, but export names each input after the keys that lead to it, so the names tell.
std::vector<size_t> match_to_ports(const SampleInputs& inputs, const std::vector<InputPort>& ports) {
  std::vector<size_t> order;
  std::vector<bool> taken(inputs.count());
  for (size_t position = 0; position < ports.size(); ++position) {
    const std::string port = letters_of(ports[position].name);
    const bool has_own_place = inputs.count() == ports.size() && !taken[position];
    size_t best = has_own_place ? position : inputs.count();
    size_t best_length = 0;
    const bool is_positional =
        has_own_place && (parse_integer(port) || parse_integer(leaf_name(inputs.path(position))));
    for (size_t i = 0; i < inputs.count() && !is_positional; ++i) {
      // The first key only says whether the input is among the args or the kwargs.
      const auto keys = split(inputs.path(i), '.');
      std::string suffix;
      for (size_t key = keys.size() - 1; key > 0 && port.ends_with(letters_of(keys[key]) + suffix); --key)
        suffix.insert(0, letters_of(keys[key]));
      if (!taken[i] && suffix.size() > best_length) std::tie(best, best_length) = std::pair(i, suffix.size());
    }
    // A positional argument has no name, and stands before those that follow it.
    for (size_t i = 0; best == inputs.count() && i < inputs.count(); ++i) {
      if (!taken[i] && parse_integer(leaf_name(inputs.path(i)))) best = i;
    }
    if (best == inputs.count()) {
      refuse(
          "cannot tell which of the {} is the input {}; give --inputs a safetensors file of the flattened inputs, "
          "named as 'pt2 inspect' shows or numbered from 0",
          counted(inputs.count(), "sample tensor"), printable(ports[position].name));
    }
    taken[best] = true;
    order.push_back(best);
  }
  return order;
}

void flatten(SampleInputs inputs, ForwardInputs& out) {
  if (inputs.is_plain() && inputs.count() != out.ports.size())
    refuse("the model takes {}, and {} were given", counted(out.ports.size(), "tensor"), inputs.count());
  for (const size_t index : match_to_ports(inputs, out.ports)) {
    if (!inputs.meta(index).opaque.empty())
      refuse("the input {} is {}", printable(inputs.path(index)), inputs.meta(index).opaque);
    if (!inputs.has_data(index)) {
      inputs.set_zeros(index);
      out.are_stand_ins = true;
    }
    out.tensors.push_back(to_host(inputs.values(index)));
  }
}

/// Compiled code is what runs, and an exported program beside it has better names.
std::vector<InputPort> ports_of(const Archive& archive, const Model& model) {
  std::vector<InputPort> exported = model.program ? input_ports(*model.program) : std::vector<InputPort>();
  if (!model.compiled) return exported;
  const Entry& source = archive.container.entries[model.compiled->source_entry];
  std::vector<InputPort> ports = in_context(source.bytes->name(), [&] {
    return parse_wrapper_inputs(source.read(limits::kJsonBytes), model.compiled->inputs);
  });
  for (size_t i = 0; i < ports.size() && ports.size() == exported.size(); ++i) ports[i].name = exported[i].name;
  return ports;
}

}  // namespace

ForwardInputs read_forward_inputs(const Archive& archive, const Model& model, const Path& replacement,
                                  unsigned batch_size) {
  ForwardInputs inputs{.ports = ports_of(archive, model)};
  if (replacement.empty()) {
    auto saved = saved_inputs(archive, model);
    if (!saved) refuse("{} keeps no sample inputs; give some with --inputs FILE", archive.name);
    flatten(std::move(*saved), inputs);
    inputs.are_stand_ins |= archive.provenance.stand_in_inputs.contains(model.name);
  } else if (const Bytes file = open_bytes(replacement); looks_like_safetensors(file_start(*file))) {
    for (const Tensor& tensor : read_numbered_tensors(file, inputs.ports)) inputs.tensors.push_back(to_host(tensor));
  } else {
    SampleInputs given(file);
    if (const auto saved = saved_inputs(archive, model)) check_same_constants(*saved, given, file->name());
    flatten(std::move(given), inputs);
  }
  if (inputs.tensors.size() != inputs.ports.size())
    refuse("the model takes {}, and {} were given", counted(inputs.ports.size(), "tensor"), inputs.tensors.size());
  if (batch_size != 0) set_batch_size(inputs.tensors, model, batch_size);
  return inputs;
}

ForwardInputs borrow_inputs(const Archive& archive, const Model& model, const ForwardInputs& others) {
  ForwardInputs inputs{ports_of(archive, model), others.tensors, others.are_stand_ins};
  if (inputs.ports.size() != others.ports.size())
    refuse("{} takes {}, and the model that it is compared with takes {}", archive.name,
           counted(inputs.ports.size(), "tensor"), others.ports.size());
  if (!std::ranges::is_permutation(inputs.ports, others.ports, {}, &InputPort::name, &InputPort::name)) return inputs;
  for (size_t i = 0; i < inputs.ports.size(); ++i) {
    const auto same = std::ranges::find(others.ports, inputs.ports[i].name, &InputPort::name);
    inputs.tensors[i] = others.tensors[static_cast<size_t>(same - others.ports.begin())];
  }
  return inputs;
}

void cast_floats_to_ports(ForwardInputs& inputs) {
  for (size_t i = 0; i < inputs.ports.size(); ++i) {
    HostTensor& given = inputs.tensors[i];
    const DType wanted = find_dtype(&DTypeInfo::name, inputs.ports[i].dtype).value_or(given.dtype);
    if (wanted == given.dtype || !is_floating(wanted) || !is_floating(given.dtype)) continue;
    const int64_t count = element_count(given.shape);
    std::string data(bytes_of(count, wanted), '\0');
    CastTally tally;
    cast(given.dtype, as_bytes(given.data).data(), wanted, as_writable(data).data(), static_cast<size_t>(count), tally);
    if (tally.overflow > 0)
      refuse("input {}: {} would overflow {}", printable(inputs.ports[i].name), counted(tally.overflow, "value"),
             name_of(wanted));
    given = {wanted, given.shape, std::move(data)};
  }
}

}  // namespace pt2kit
