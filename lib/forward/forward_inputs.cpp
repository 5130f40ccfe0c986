#include "lib/forward/forward_inputs.h"

#include <numeric>

#include "formats/checkpoint/safetensors.h"
#include "formats/io/sniff.h"
#include "formats/pt2/graph/program_text.h"
#include "formats/support/limits.h"
#include "formats/support/text.h"
#include "lib/forward/batch_size.h"
#include "lib/plan/inputs.h"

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

/// Which pickled tensor is each input of the graph. Flattening a registered container is Python code that we do not
/// run, but export names each input after the keys that lead to it, so the names tell.
std::vector<size_t> match_to_ports(const SampleInputs& inputs, const Program& program) {
  const std::vector<size_t> ports = values_in(program.user_inputs);
  std::vector<size_t> order;
  std::vector<bool> taken(inputs.count());
  for (size_t position = 0; position < ports.size(); ++position) {
    const std::string port = letters_of(program.values[ports[position]].name);
    const bool has_own_place = inputs.count() == ports.size() && !taken[position];
    size_t best = has_own_place ? position : inputs.count();
    size_t best_length = 0;
    for (size_t i = 0; i < inputs.count() && !(has_own_place && parse_integer(leaf_name(inputs.path(position)))); ++i) {
      // The first part only says whether it is among the args or the kwargs.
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
          "named 0, 1 and so on",
          counted(inputs.count(), "sample tensor"), printable(program.values[ports[position]].name));
    }
    taken[best] = true;
    order.push_back(best);
  }
  return order;
}

ForwardInputs flatten(SampleInputs inputs, const Model& model) {
  ForwardInputs out;
  std::vector<size_t> order(inputs.count());
  std::iota(order.begin(), order.end(), 0);
  for (const size_t index : model.program ? match_to_ports(inputs, *model.program) : order) {
    if (!inputs.meta(index).opaque.empty())
      refuse("the input {} is {}", printable(inputs.path(index)), inputs.meta(index).opaque);
    if (!inputs.has_data(index)) {
      inputs.set_zeros(index);
      out.are_stand_ins = true;
    }
    out.tensors.push_back(to_host(inputs.values(index)));
  }
  return out;
}

}  // namespace

ForwardInputs read_forward_inputs(const Archive& archive, const Model& model, const Path& replacement,
                                  unsigned batch_size) {
  ForwardInputs inputs;
  if (replacement.empty()) {
    auto saved = saved_inputs(archive, model);
    if (!saved) refuse("{} keeps no sample inputs; give some with --inputs FILE", archive.name);
    inputs = flatten(std::move(*saved), model);
    inputs.are_stand_ins |= archive.notes.stand_in_inputs.contains(model.name);
  } else if (const Bytes file = open_bytes(replacement); looks_like_safetensors(file_start(*file))) {
    for (const Tensor& tensor : read_numbered_tensors(file)) inputs.tensors.push_back(to_host(tensor));
  } else {
    inputs = flatten(SampleInputs(file), model);
  }
  const std::vector<size_t> ports = model.program ? values_in(model.program->user_inputs) : std::vector<size_t>();
  const size_t wanted = model.compiled && !model.program ? model.compiled->inputs.size() : ports.size();
  if (inputs.tensors.size() != wanted)
    refuse("the model takes {}, and {} were given", counted(wanted, "tensor"), inputs.tensors.size());
  if (batch_size != 0) set_batch_size(inputs.tensors, model, batch_size);
  for (size_t i = 0; i < ports.size(); ++i)
    check_input(*model.program, ports[i], inputs.tensors[i].dtype, inputs.tensors[i].shape);
  return inputs;
}

}  // namespace pt2kit
