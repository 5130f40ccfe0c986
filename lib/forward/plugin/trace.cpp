// Finds the node where the NaN or the infinity of an output began.

#include <ATen/ops/view_as_real.h>
#include <algorithm>
#include <cmath>
#include <map>

#include "program.h"

namespace pt2kit::plugin {
namespace {

/// The kinds of value that are not finite in a tensor.
struct Specials {
  bool nan = false;
  bool positive = false;
  bool negative = false;

  bool any() const { return nan || positive || negative; }
  bool only_negative() const { return negative && !nan && !positive; }
};

bool holds_floats(const c10::IValue& value) {
  return value.isTensor() && value.toTensor().defined() && value.toTensor().has_storage() &&
         (value.toTensor().is_floating_point() || value.toTensor().is_complex());
}

Specials specials_in(const at::Tensor& tensor) {
  at::Tensor real = tensor.is_complex() ? at::view_as_real(tensor.resolve_conj()) : tensor;
  if (real.element_size() == 1) real = real.to(at::kFloat);
  if (std::isfinite(real.sum().item<double>())) return {};
  return {real.isnan().any().item<bool>(), real.isposinf().any().item<bool>(), real.isneginf().any().item<bool>()};
}

bool is_infinite_literal(const c10::IValue& value) {
  if (value.isTensor()) return holds_floats(value) && value.toTensor().isinf().any().item<bool>();
  return value.isDouble() && std::isinf(value.toDouble());
}

/// Whether an operator turns floats into indices, in which a NaN no longer shows.
bool ranks_values(const std::string& target) {
  return std::ranges::any_of(std::array{"aten.argmax.", "aten.argmin.", "aten.argsort.", "aten.sort.", "aten.topk.",
                                        "aten.max.dim", "aten.min.dim"},
                             [&](const char* name) { return target.starts_with(name); });
}

/// Where some values that are not finite began.
struct Origin {
  /// The kinds are in the order in which they are blamed. A mask that was added to another mask gives only negative
  /// infinity.
  enum class Kind : uint8_t { fault, negative_overflow, mask };

  Kind kind = Kind::fault;
  // The position of the instruction that made the values, or that first read their source.
  std::optional<size_t> position = {};
  std::string source = {};

  auto rank() const { return std::pair(kind, position.value_or(SIZE_MAX)); }
};

/// Follows NaNs and infinities from each node to the next, so that values which never reach an output are not blamed.
class Tracer {
 public:
  explicit Tracer(const Program& program) : graph_(program.graph()), run_(program.begin()) {
    const Values arguments = program.arguments();
    for (size_t i = 0; i < arguments.size(); ++i) {
      const Specials found = holds_floats(arguments[i]) ? specials_in(arguments[i].toTensor()) : Specials();
      if (!found.any()) continue;
      const auto& [kind, name] = program.sources()[i];
      taint(arguments[i].toTensor(),
            {.kind = kind != "parameter" && found.only_negative() ? Origin::Kind::mask : Origin::Kind::fault,
             .source = (kind == "user_input" ? "the input " : "the weight ") + name});
    }
    while (run_.position() < graph_.instructions().size()) advance();
    outputs_ = tensors_among(program.finish(run_));
  }

  void report_to(const std::function<void(const ForwardFault&)>& report) const {
    std::vector<std::pair<size_t, Origin>> faults;
    for (size_t i = 0; i < outputs_.size(); ++i) {
      const auto origin = c10::isIntegralType(outputs_[i].scalar_type(), true) ? ranked_ : origin_of(outputs_[i]);
      if (origin) faults.emplace_back(i, *origin);
    }
    std::ranges::stable_sort(faults, {}, [](const auto& fault) { return fault.second.rank(); });
    const Instruction none;
    for (const auto& [output, origin] : faults) {
      const Instruction& at = origin.position ? graph_.instructions()[*origin.position] : none;
      report({output, origin.kind == Origin::Kind::mask, at.node.c_str(), at.target.c_str(),
              graph_.module_of(at).c_str(), origin.source.c_str()});
    }
  }

 private:
  /// A taint belongs to a storage, so that a write through a view taints its base. The weak reference keeps the address
  /// from reuse.
  struct Taint {
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;
    Origin origin;
  };

  void taint(const at::Tensor& tensor, Origin origin) {
    taints_.insert_or_assign(tensor.storage().unsafeGetStorageImpl(),
                             Taint{tensor.storage().getWeakStorageImpl(), std::move(origin)});
  }

  std::optional<Origin> origin_of(const c10::IValue& value) const {
    if (!holds_floats(value)) return std::nullopt;
    const auto found = taints_.find(value.toTensor().storage().unsafeGetStorageImpl());
    return found != taints_.end() && specials_in(value.toTensor()).any() ? std::optional(found->second.origin)
                                                                         : std::nullopt;
  }

  /// The origin that is most to blame among the origins of the operands.
  std::optional<Origin> inherited_by(const Instruction& instruction) const {
    std::optional<Origin> worst;
    for_each_leaf(instruction.operands, [&](const Operand& operand) {
      std::optional<Origin> origin;
      if (operand.kind == Operand::Kind::value) origin = origin_of(run_.slot(operand.slot));
      if (is_infinite_literal(operand.constant)) origin = Origin{.kind = Origin::Kind::mask};
      if (origin && !origin->position) origin->position = run_.position();
      if (origin && (!worst || origin->rank() < worst->rank())) worst = std::move(origin);
    });
    return worst;
  }

  static Origin origin_for(const Specials& found, size_t position, const std::optional<Origin>& inherited) {
    const bool is_mask_still = !found.nan && !(found.positive && found.negative);
    if (inherited && (inherited->kind != Origin::Kind::mask || is_mask_still)) return *inherited;
    return {.kind = found.only_negative() ? Origin::Kind::negative_overflow : Origin::Kind::fault,
            .position = position};
  }

  void advance() {
    const size_t position = run_.position();
    const Instruction& instruction = graph_.instructions()[position];
    const std::optional<Origin> inherited = inherited_by(instruction);
    if (!ranked_ && inherited && inherited->kind == Origin::Kind::fault && ranks_values(instruction.target))
      ranked_ = inherited;
    Values made;
    for (const size_t index : instruction.written)
      for_each_leaf({instruction.operands[index]}, [&](const Operand& operand) {
        if (operand.kind == Operand::Kind::value) made.push_back(run_.slot(operand.slot));
      });
    run_.advance();
    for (const auto& slot : instruction.results) {
      if (slot) made.push_back(run_.slot(*slot));
    }
    // The content of new memory is nobody's fault.
    const bool is_uninitialized =
        instruction.target.starts_with("aten.empty") || instruction.target.starts_with("aten.new_empty");
    for (const c10::IValue& value : made) {
      if (!holds_floats(value)) continue;
      if (is_uninitialized) value.toTensor().zero_();
      if (const Specials found = specials_in(value.toTensor()); found.any())
        taint(value.toTensor(), origin_for(found, position, inherited));
    }
  }

  const Graph& graph_;
  GraphRun run_;
  std::map<const c10::StorageImpl*, Taint> taints_;
  std::optional<Origin> ranked_;  // The first fault that became an index.
  std::vector<at::Tensor> outputs_;
};

}  // namespace

void trace_faults(Program& program, const std::function<void(const ForwardFault&)>& report) {
  Tracer(program).report_to(report);
}

}  // namespace pt2kit::plugin
