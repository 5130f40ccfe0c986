// Compares two models module by module.

#include <algorithm>
#include <map>

#include "activation_error.h"
#include "program.h"

namespace pt2kit::plugin {
namespace {

/// A moment at which a module call's values are alive: as it begins, or as it ends.
struct Stop {
  size_t position = 0;
  bool is_entry = false;
  size_t call = 0;
  std::vector<size_t> slots = {};
};

using StopKey = std::tuple<std::string, size_t, bool>;

struct Activation {
  size_t slot;
  at::Tensor tensor;
};
using Activations = std::vector<Activation>;

/// A program's run, and the stops along it.
class Walk {
 public:
  explicit Walk(const Program& program)
      : program_(program), graph_(program.graph()), run_(program.begin()), makers_(graph_.slot_count()) {
    find_stops();
  }

  /// The stops in the order that the run reaches them, with inner calls ending before outer calls.
  const std::vector<Stop>& stops() const { return stops_; }
  StopKey key_of(const Stop& stop) const {
    return {path_of(stop.call), graph_.calls()[stop.call].ordinal, stop.is_entry};
  }
  const std::string& path_of(size_t call) const { return graph_.calls()[call].path; }
  /// The innermost call that made a value. Nothing for an input or a weight.
  std::optional<size_t> maker_of(size_t slot) const { return makers_[slot]; }
  /// The number of tensors that the run has changed in place.
  size_t writes() const { return writes_; }

  /// Runs to a stop, and returns its tensors. The run must not have passed the stop.
  Activations go_to(const Stop& stop) {
    for (; run_.position() < stop.position; run_.advance())
      writes_ += graph_.instructions()[run_.position()].written.size();
    Activations found;
    for (const size_t slot : stop.slots) {
      const c10::IValue& value = run_.slot(slot);
      if (value.isTensor() && value.toTensor().defined()) found.push_back({slot, value.toTensor()});
    }
    return found;
  }

  Values finish() { return program_.finish(run_); }

 private:
  /// A call's inputs and outputs are the values that cross its bounds.
  void record_use(size_t slot, size_t user, std::vector<Stop>& entries, std::vector<Stop>& exits) const {
    if (!makers_[slot]) return;
    // A call comes after its parent, so the later of two calls is no ancestor of the other.
    for (size_t maker = makers_[slot].value_or(0); maker != user;) {
      const bool leaves = maker > user;
      size_t& call = leaves ? maker : user;
      (leaves ? exits : entries)[call].slots.push_back(slot);
      call = graph_.calls()[call].parent;
    }
  }

  void find_stops() {
    std::vector<Stop> entries;
    std::vector<Stop> exits;
    for (size_t call = 0; call < graph_.calls().size(); ++call) {
      entries.push_back({.position = SIZE_MAX, .is_entry = true, .call = call});
      exits.push_back({.call = call});
    }
    const auto record_uses = [&](const std::vector<Operand>& operands, size_t user) {
      for_each_leaf(operands, [&](const Operand& operand) {
        if (operand.kind == Operand::Kind::value) record_use(operand.slot, user, entries, exits);
      });
    };
    for (size_t position = 0; position < graph_.instructions().size(); ++position) {
      const Instruction& instruction = graph_.instructions()[position];
      record_uses(instruction.operands, instruction.call);
      for (const auto& slot : instruction.results) {
        if (slot) makers_[*slot] = instruction.call;
      }
      for (size_t call = instruction.call; call != 0; call = graph_.calls()[call].parent) {
        entries[call].position = std::min(entries[call].position, position);
        exits[call].position = position + 1;
      }
    }
    record_uses(graph_.outputs(), 0);
    stops_ = std::move(exits);
    stops_.insert(stops_.end(), entries.begin(), entries.end());
    std::erase_if(stops_, [](const Stop& stop) { return stop.slots.empty(); });
    for (Stop& stop : stops_) {
      std::ranges::sort(stop.slots);
      stop.slots.erase(std::unique(stop.slots.begin(), stop.slots.end()), stop.slots.end());
    }
    std::ranges::sort(stops_, {},
                      [](const Stop& stop) { return std::tuple(stop.position, stop.is_entry, ~stop.call); });
  }

  const Program& program_;
  const Graph& graph_;
  GraphRun run_;
  std::vector<std::optional<size_t>> makers_;
  std::vector<Stop> stops_;
  size_t writes_ = 0;
};

/// Runs two programs side by side. A tensor outlives its last use only if the two call their modules in different
/// orders.
class Lockstep {
 public:
  using Report = std::function<void(const ForwardComparison&)>;

  Lockstep(const Program& model, const Program& reference, double tolerance)
      : model_(model), reference_(reference), tolerance_(tolerance) {
    std::set<StopKey> own;
    for (const Stop& stop : model_.stops()) own.insert(model_.key_of(stop));
    for (const Stop& stop : reference_.stops()) {
      if (!own.contains(reference_.key_of(stop))) continue;
      common_.emplace(reference_.key_of(stop), waiting_.size());
      waiting_.push_back(&stop);
    }
    is_taken_.resize(waiting_.size());
  }

  void compare_modules(const Report& report) {
    for (const Stop& stop : model_.stops()) {
      const auto common = common_.find(model_.key_of(stop));
      if (common == common_.end()) continue;
      const Activations found = model_.go_to(stop);
      const Activations expected = take_from_reference(common->second);
      if (stop.is_entry) {
        record_inputs(stop.call, found, expected);
      } else {
        report_outputs(stop.call, found, expected, report);
      }
    }
  }

  bool has_diverged() const { return has_diverged_; }
  std::pair<Values, Values> finish() { return {model_.finish(), reference_.finish()}; }

 private:
  Activations take_from_reference(size_t index) {
    is_taken_[index] = true;
    if (auto kept = passed_.extract(index)) return std::move(kept.mapped());
    for (; waiting_[next_]->position < waiting_[index]->position; ++next_) {
      if (is_taken_[next_]) continue;
      Activations& kept = passed_[next_] = reference_.go_to(*waiting_[next_]);
      // The run may write to the tensor later.
      for (Activation& activation : kept) activation.tensor = activation.tensor.clone();
    }
    return reference_.go_to(*waiting_[index]);
  }

  /// An outer module often returns what an inner one did, so errors are kept until something is written in place.
  double error_of(const Activation& found, const Activation& expected) {
    const size_t writes = model_.writes() + reference_.writes();
    if (std::exchange(writes_, writes) != writes) errors_.clear();
    const auto [known, is_new] = errors_.try_emplace({found.slot, expected.slot});
    if (is_new) known->second = activation_error(found.tensor, expected.tensor);
    return known->second;
  }

  static bool is_integer(const Activation& value) { return c10::isIntegralType(value.tensor.scalar_type(), true); }
  static bool are_comparable(const Activation& a, const Activation& b) {
    return a.tensor.sizes() == b.tensor.sizes() && is_integer(a) == is_integer(b);
  }

  /// A module that is given a wrong input is not at fault. The fault lies with the module whose own operators made that
  /// input.
  void record_inputs(size_t call, const Activations& found, const Activations& expected) {
    if (has_diverged_ || !std::ranges::equal(found, expected, are_comparable)) return;
    for (size_t i = 0; i < found.size(); ++i) {
      if (!(error_of(found[i], expected[i]) <= tolerance_))
        misled_by_.emplace(call, model_.maker_of(found[i].slot).value_or(0));
    }
  }

  void report_outputs(size_t call, Activations found, Activations expected, const Report& report) {
    if (!std::ranges::equal(found, expected, are_comparable)) {
      // Where two graphs differ inside a module, the floats that it makes last are still its result.
      for (Activations* side : {&found, &expected}) {
        std::erase_if(*side, is_integer);
        if (!side->empty()) side->erase(side->begin(), side->end() - 1);
      }
    }
    if (found.empty() || !std::ranges::equal(found, expected, are_comparable)) return;
    double error = 0;
    for (size_t i = 0; i < found.size(); ++i) error = worse_error(error, error_of(found[i], expected[i]));
    const bool is_first = !(error <= tolerance_) && !std::exchange(has_diverged_, true);
    size_t culprit = call;
    for (size_t hops = 0; is_first && misled_by_.contains(culprit) && hops < misled_by_.size(); ++hops)
      culprit = misled_by_.at(culprit);
    report({model_.path_of(call).c_str(), error, is_first ? model_.path_of(culprit).c_str() : nullptr});
  }

  Walk model_;
  Walk reference_;
  double tolerance_;
  std::vector<const Stop*> waiting_;  // The reference's stops that the model has too.
  std::map<StopKey, size_t> common_;
  std::vector<bool> is_taken_;
  size_t next_ = 0;
  std::map<size_t, Activations> passed_;
  std::map<std::pair<size_t, size_t>, double> errors_;
  size_t writes_ = 0;
  std::map<size_t, size_t> misled_by_;
  bool has_diverged_ = false;
};

/// Adds the keys and positions that lead to each leaf of a nesting.
void add_paths(const Json& spec, const std::string& path, std::vector<std::string>& paths) {
  if (spec.at("type").is_null()) return paths.push_back(path);
  const Json keys = spec.at("context").is_string() ? Json::parse(spec.at("context").get<std::string>(), nullptr, false)
                                                   : spec.at("context");
  const Json& children = spec.at("children_spec");
  const bool has_keys = keys.is_array() && keys.size() == children.size();
  for (size_t i = 0; i < children.size(); ++i)
    add_paths(children[i], path + "/" + (has_keys ? keys[i].dump() : std::to_string(i)), paths);
}

std::vector<std::string> output_paths(ForwardModel& model) {
  std::vector<std::string> paths;
  if (const std::string spec = model.output_spec(); !spec.empty()) add_paths(Json::parse(spec).at(1), "", paths);
  return paths;
}

/// Two models may return the same dictionary in different orders.
Values in_order_of(ForwardModel& model, ForwardModel& reference, const Values& expected) {
  const std::vector<std::string> ours = output_paths(model);
  const std::vector<std::string> theirs = output_paths(reference);
  if (theirs.size() != expected.size() || !std::ranges::is_permutation(ours, theirs)) return expected;
  Values ordered;
  for (const std::string& path : ours)
    ordered.push_back(expected[static_cast<size_t>(std::ranges::find(theirs, path) - theirs.begin())]);
  return ordered;
}

double error_of_outputs(const Values& found, const Values& expected) {
  const std::vector<at::Tensor> ours = tensors_among(found);
  const std::vector<at::Tensor> theirs = tensors_among(expected);
  if (!std::ranges::equal(ours, theirs, {}, &at::Tensor::sizes, &at::Tensor::sizes))
    throw std::runtime_error("its outputs and those of the other model differ in number or in shape");
  double error = 0;
  for (size_t i = 0; i < ours.size(); ++i) error = worse_error(error, activation_error(ours[i], theirs[i]));
  return error;
}

}  // namespace

Values compare_models(ForwardModel& model, ForwardModel& reference, double tolerance,
                      const std::function<void(const ForwardComparison&)>& report) {
  std::optional<Lockstep> both;
  if (model.as_program() != nullptr && reference.as_program() != nullptr)
    both.emplace(*model.as_program(), *reference.as_program(), tolerance).compare_modules(report);
  auto [found, expected] = both ? both->finish() : std::pair(model.run(nullptr), reference.run(nullptr));
  const double error = error_of_outputs(found, in_order_of(model, reference, expected));
  report({"", error, error <= tolerance || (both && both->has_diverged()) ? nullptr : ""});
  return std::move(found);
}

}  // namespace pt2kit::plugin
