#include "lib/fill/move.h"

#include "lib/fill/inputs.h"

namespace pt2kit {
namespace {

void check_compiled_stays(const Target& target, const Model& model, const CompiledCode& code,
                          const Placement& placement, Faults& faults) {
  const bool moves_weight = std::ranges::any_of(model.weights, [](const Weight& weight) {
    return !weight.expected_device.is_meta() && weight.meta.device != weight.expected_device;
  });
  if (const Device compiled{code.device}; moves_weight || placement.of_saved(compiled) != compiled)
    faults.add("its code was compiled for {}, and cannot be moved; compile it again for the other device", code.device);
  for (const Weight& weight : model.weights) {
    if (weight.takers == Weight::Takers::code_only && weight.byte_count() > 0 && !weight.views.empty() &&
        target.storages[weight.views[0].storage].extent == Storage::Extent::nowhere) {
      faults.add("{}: the package was compiled without its weights, so it has no place for them", weight.name);
    }
  }
}

void report_moves(Plan& plan, size_t index) {
  const Model& before = plan.source().models[index];
  std::set<std::string> moves;
  for (size_t i = 0; i < before.weights.size(); ++i) {
    const Device& saved = before.weights[i].meta.device;
    // An xl weight is saved as a meta tensor.
    const Device& from = saved.is_meta() ? before.weights[i].expected_device : saved;
    const Device& to = plan.result().at({index, i}).meta.device;
    if (saved != to) plan.restructured.insert(index);
    if (from != to) moves.insert(fmt::format("from {} to {}", from.text(), to.text()));
  }
  for (const std::string& move : moves)
    plan.report.notes.push_back(fmt::format("{}: weights move {}", before.name, move));
}

void record_inputs(Plan& plan, const Model& model, const PreparedInputs& prepared, bool are_replaced) {
  if (prepared.inputs && (prepared.inputs->is_changed() || are_replaced))
    plan.entries[model.inputs_entry] = memory_bytes(model.inputs_entry, prepared.inputs->write());
  plan.provenance.stand_in_inputs.erase(model.name);
  if (!prepared.are_stand_ins) return;
  plan.provenance.stand_in_inputs.insert(model.name);
  plan.report.notes.push_back(
      fmt::format("{}: zeros stand in for sample inputs that had no data; --inputs FILE gives real ones", model.name));
}

}  // namespace

void check_move_options(const Plan& plan, const MaterializeOptions& options) {
  if (!options.inputs.empty() && (plan.models.size() > 1 || !plan.source().models[plan.models[0]].program)) {
    fail_usage("--inputs is for one exported program; {}",
               plan.models.size() > 1 ? "choose it with --model" : "a compiled package keeps no sample inputs");
  }
  check_place_keys(plan.source(), plan.models, options);
}

void plan_move(Operation& operation, Plan& plan, const Archive& archive, const MaterializeOptions& options) {
  const Bytes inputs = options.inputs.empty() ? nullptr : operation.inputs().open(options.inputs);
  for (const size_t index : plan.models) {
    Model& model = plan.reshape().models[index];
    const Placement placement(model, options);
    Faults faults;
    place_weights(model, placement, faults);
    for (size_t i = 0; i < model.weights.size(); ++i) {
      const Weight& weight = model.weights[i];
      if (!weight.wrapper.empty() && weight.meta.device != archive.models[index].weights[i].meta.device)
        faults.add(
            "{}: it is part of a tensor subclass, which cannot be moved to {}; export it after run_decompositions()",
            weight.name, weight.meta.device.text());
    }
    const auto graph = model.program ? std::optional(place_graph(model, placement, faults)) : std::nullopt;
    if (model.compiled) check_compiled_stays(plan.result(), model, *model.compiled, placement, faults);
    faults.refuse_if_any(fmt::format("cannot place the model {} of {}", printable(model.name), archive.name));
    report_moves(plan, index);
    if (!graph) continue;
    if (!graph->is_empty()) {
      // New scales have left every offset as it was.
      Bytes& text =
          plan.entries.try_emplace(model.graph_entry, archive.container.require(model.graph_entry).bytes).first->second;
      text = graph->apply(text);
      plan.restructured.insert(index);
    }
    record_inputs(plan, model, prepare_inputs(archive, model, placement, *graph, inputs), inputs != nullptr);
  }
}

}  // namespace pt2kit
