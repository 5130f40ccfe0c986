#include "lib/forward/batch_size.h"

#include <algorithm>
#include <map>
#include <optional>
#include "formats/numeric/cast.h"
#include "formats/pt2/graph/operators.h"
#include "formats/pt2/graph/program_text.h"
#include "formats/support/fail.h"
#include "formats/support/limits.h"
#include "formats/support/text.h"

namespace pt2kit {
namespace {

void check_input_size(uint64_t size) {
  if (size > limits::kJsonBytes)
    fail_invalid("--batch-size would make an input of {} bytes, past the limit of {}", size, limits::kJsonBytes);
}

void tile(HostTensor& tensor, int64_t rows) {
  if (tensor.shape.empty() || tensor.shape[0] == 0) refuse("--batch-size cannot tile an input that has no rows");
  const std::string once = tensor.data;
  const uint64_t size =
      checked_multiply<uint64_t>(once.size() / static_cast<uint64_t>(tensor.shape[0]), static_cast<uint64_t>(rows));
  check_input_size(size);
  while (tensor.data.size() < size) tensor.data += once;
  tensor.data.resize(size);
  tensor.shape[0] = rows;
}

bool is_integer_vector(const HostTensor& tensor) {
  return tensor.shape.size() == 1 && (tensor.dtype == DType::int64 || tensor.dtype == DType::int32);
}

std::vector<int64_t> integers_of(const HostTensor& tensor) {
  std::vector<int64_t> values(static_cast<size_t>(tensor.shape[0]));
  CastTally exact;
  cast(tensor.dtype, as_bytes(tensor.data).data(), DType::int64, reinterpret_cast<std::byte*>(values.data()),
       values.size(), exact);
  return values;
}

/// Whether some values could say where bags begin among `count` ids.
bool are_offsets(const std::vector<int64_t>& values, int64_t count) {
  return !values.empty() && values.front() == 0 && values.back() <= count && std::ranges::is_sorted(values);
}

[[noreturn]] void refuse_offsets(std::string_view name, std::string_view reason) {
  refuse("--batch-size cannot repeat the input {}, {}; give a batch of that size with --inputs", printable(name),
         reason);
}

/// A package does not say which sizes are dynamic, so the batch is taken to be the first input's first dimension.
void tile_for_package(std::vector<HostTensor>& tensors, int64_t rows) {
  const std::vector<HostTensor> given = tensors;
  for (size_t i = 0; i < given.size(); ++i) {
    if (given[0].shape.empty() || given[i].shape.empty() || given[i].shape[0] != given[0].shape[0]) continue;
    for (const HostTensor& other : given) {
      const auto delimits = [](const HostTensor& offsets, const HostTensor& ids) {
        return are_offsets(integers_of(offsets), ids.shape[0]);
      };
      if (&other != &given[i] && is_integer_vector(other) && is_integer_vector(given[i]) &&
          (delimits(other, given[i]) || delimits(given[i], other)))
        refuse_offsets(std::to_string(i), "which may be the ids or the offsets of an embedding bag");
    }
    tile(tensors[i], rows);
  }
}

/// An embedding bag whose offsets are an input. Inputs go by their positions.
struct Bags {
  size_t offsets = 0;
  std::vector<size_t> members;  // The inputs that hold the ids, and any weights of the ids.
  bool has_last_offset = false;
};

class Batcher {
 public:
  Batcher(std::vector<HostTensor>& tensors, const Program& program)
      : tensors_(tensors), given_(tensors), program_(program), ports_(values_in(program.user_inputs)) {
    for (size_t i = 0; i < ports_.size(); ++i) {
      const std::vector<std::string> sizes = symbolic_shape(program, ports_[i]);
      symbols_.push_back(sizes.empty() || parse_integer(sizes[0]) ? "" : sizes[0]);
      if (given_[i].shape.size() == 1) same_as_[ports_[i]] = i;
      if (is_integer_vector(given_[i]) && !symbols_[i].empty()) made_from_[ports_[i]] = i;
    }
    for (const Graph& graph : program.graphs) {
      for (const Node& node : graph.nodes) follow(node);
    }
  }

  void set(int64_t rows) {
    std::vector<bool> is_of_bags(ports_.size());
    for (const Bags& bags : bags_) {
      if (symbols_[bags.offsets].empty()) continue;
      is_of_bags[bags.offsets] = true;
      for (const size_t member : bags.members) is_of_bags[member] = true;
    }
    std::string batch;
    for (size_t i = 0; i < ports_.size(); ++i) {
      if (is_of_bags[i] || symbols_[i].empty()) continue;
      if (batch.empty()) batch = symbols_[i];
      if (symbols_[i] == batch) tile(tensors_[i], rows);
    }
    if (batch.empty() && std::ranges::count(is_of_bags, true) == 0)
      refuse(
          "--batch-size needs a dynamic first dimension, and this model was exported with none; see torch.export.Dim");
    for (const Bags& bags : bags_) {
      if (is_of_bags[bags.offsets])
        repeat(bags, bags.has_last_offset && symbols_[bags.offsets] == batch ? rows - 1 : rows);
    }
    check_equal_sizes();
  }

 private:
  std::string_view name_of_port(size_t port) const { return program_.values[ports_[port]].name; }

  static std::optional<size_t> port_in(const std::map<size_t, size_t>& ports, const Argument& argument) {
    const auto found = argument.values.size() == 1 ? ports.find(argument.values[0]) : ports.end();
    return found == ports.end() ? std::nullopt : std::optional(found->second);
  }

  void follow(const Node& node) {
    const Operator& op = operators_.of(node);
    std::vector<std::pair<size_t, size_t>> copies = forwarded_values(program_, node);
    const std::vector<size_t> inputs = values_in(node.inputs);
    const std::vector<size_t> outputs = values_in(node.outputs);
    if ((op.name == "to" || op.name == "_to_copy") && !inputs.empty() && outputs.size() == 1)
      copies.emplace_back(inputs[0], outputs[0]);
    for (const auto& [from, to] : copies) {
      if (same_as_.contains(from)) same_as_[to] = same_as_[from];
      if (made_from_.contains(from)) made_from_[to] = made_from_[from];
    }
    for (const Argument& argument : node.inputs) {
      if (argument.name == "offsets" || argument.name == "lengths") record_offsets(node, op, argument);
    }
    const auto source = std::ranges::find_if(inputs, [&](size_t value) { return made_from_.contains(value); });
    if (source == inputs.end() || op.role == Role::describes) return;
    for (const size_t value : outputs) made_from_[value] = made_from_[*source];
  }

  void record_offsets(const Node& node, const Operator& op, const Argument& offsets) {
    const auto source = port_in(made_from_, offsets);
    if (!source) return;
    if (!port_in(same_as_, offsets) || op.name.find("embedding_bag") == std::string_view::npos)
      refuse_offsets(name_of_port(*source), fmt::format("which gives {} its {}", node.target, offsets.name));
    Bags& bags = bags_.emplace_back(Bags{*source, {}});
    for (const Argument& argument : node.inputs) {
      if (argument.name == "include_last_offset")
        bags.has_last_offset = argument.literal != nullptr && argument.literal->text == "true";
      if ((argument.name != "indices" && argument.name != "per_sample_weights") || argument.values.empty()) continue;
      const auto member = port_in(same_as_, argument);
      if (!member || symbols_[*member].empty())
        refuse_offsets(name_of_port(*source),
                       fmt::format("since the {} of its bags are no input of a dynamic size", argument.name));
      bags.members.push_back(*member);
    }
  }

  void repeat(const Bags& bags, int64_t count) {
    std::vector<int64_t> starts = integers_of(given_[bags.offsets]);
    const int64_t ids = bags.members.empty() ? 0 : given_[bags.members[0]].shape[0];
    if (!bags.has_last_offset) starts.push_back(ids);
    if (starts.size() < 2 || !are_offsets(starts, ids))
      refuse_offsets(name_of_port(bags.offsets), "which holds no valid offsets");
    const int64_t period = std::ssize(starts) - 1;
    const auto start_of = [&](int64_t bag) {
      return bag / period * starts.back() + starts[static_cast<size_t>(bag % period)];
    };
    HostTensor offsets{given_[bags.offsets].dtype, {count + (bags.has_last_offset ? 1 : 0)}, {}};
    for (int64_t bag = 0; bag < offsets.shape[0]; ++bag) {
      const int64_t start = start_of(bag);
      offsets.data.append(reinterpret_cast<const char*>(&start), size_of(offsets.dtype));
    }
    tensors_[bags.offsets] = std::move(offsets);
    for (const size_t member : bags.members) {
      HostTensor repeated{given_[member].dtype,
                          {starts.back()},
                          given_[member].data.substr(0, bytes_of(starts.back(), given_[member].dtype))};
      if (starts.back() > 0) tile(repeated, start_of(count));
      if (repeated_.emplace(member, repeated.shape[0]).first->second != repeated.shape[0])
        refuse_offsets(name_of_port(member), "which is cut into bags in two ways");
      tensors_[member] = std::move(repeated);
    }
  }

  void check_equal_sizes() const {
    std::map<std::string_view, int64_t> sizes;
    for (size_t i = 0; i < ports_.size(); ++i) {
      if (!symbols_[i].empty() &&
          sizes.emplace(symbols_[i], tensors_[i].shape[0]).first->second != tensors_[i].shape[0])
        refuse_offsets(name_of_port(i), "whose size the graph ties to another's");
    }
  }

  std::vector<HostTensor>& tensors_;
  std::vector<HostTensor> given_;
  const Program& program_;
  std::vector<size_t> ports_;
  std::vector<std::string> symbols_;  // The symbol of each input's first dimension, or "" if that dimension is fixed.
  Operators operators_;
  // These map a value to an input: to the vector that the value equals, and to a dynamic vector of integers that it
  // depends on.
  std::map<size_t, size_t> same_as_;
  std::map<size_t, size_t> made_from_;
  std::vector<Bags> bags_;
  std::map<size_t, int64_t> repeated_;  // The new sizes of the bags' members.
};

}  // namespace

void set_batch_size(std::vector<HostTensor>& tensors, const Model& model, int64_t rows) {
  if (model.program) {
    Batcher(tensors, *model.program).set(rows);
  } else {
    tile_for_package(tensors, rows);
  }
}

}  // namespace pt2kit
