#include "pt2kit/materialize.h"

#include "lib/open/archive_access.h"
#include "lib/open/output_guards.h"
#include "lib/plan/fill.h"
#include "lib/plan/inputs.h"
#include "lib/sink/archive_draft.h"
#include "lib/sink/weight_files.h"

namespace pt2kit {
namespace {

/// Moves a model's weights and graph, and says whether that changed either.
bool move_model(const Archive& archive, Model& model, const Placement& placement, std::optional<GraphRewrite>& graph,
                ChangeReport& report) {
  Faults faults;
  std::vector<Device> before;
  for (const Weight& weight : model.weights) before.push_back(weight.meta.device);
  place_weights(model, placement, faults);
  if (model.program) graph.emplace(place_graph(model, placement, faults));
  if (model.compiled) {
    const Device compiled{model.compiled->device};
    const bool moves_weight = std::ranges::any_of(model.weights, [](const Weight& weight) {
      return !weight.expected_device.is_meta() && weight.meta.device != weight.expected_device;
    });
    if (moves_weight || placement.of_saved(compiled) != compiled) {
      faults.add("its code was compiled for {}, and cannot be moved; compile it again for the other device",
                 model.compiled->device);
    }
    for (const Weight& weight : model.weights) {
      if (weight.only_in_code && weight.byte_count() > 0 && !weight.homes.empty() &&
          archive.storages[weight.homes[0].storage].entry == Storage::kNoEntry) {
        faults.add("{}: the package was compiled without its weights, so it has no place for them", weight.name);
      }
    }
  }
  faults.refuse_if_any(fmt::format("cannot place the model {} of {}", printable(model.name), archive.name()));
  std::set<std::string> moves;
  bool changed = false;
  for (size_t i = 0; i < before.size(); ++i) {
    const Weight& weight = model.weights[i];
    const Device& from = before[i].is_meta() ? weight.expected_device : before[i];  // As for an xl weight.
    changed |= before[i] != weight.meta.device;
    if (from != weight.meta.device) moves.insert(fmt::format("from {} to {}", from.text(), weight.meta.device.text()));
  }
  for (const std::string& move : moves) report.notes.push_back(fmt::format("{}: weights move {}", model.name, move));
  return changed || (graph && !graph->is_empty());
}

void write_inputs(const Archive& archive, const Model& model, const Placement& placement, const GraphRewrite& graph,
                  const Path& replacement, ArchiveDraft& draft, ChangeReport& report) {
  const PreparedInputs prepared = prepare_inputs(archive, model, placement, graph, replacement);
  if (prepared.inputs && (prepared.inputs->is_changed() || !replacement.empty()))
    draft.put(model.inputs_entry, prepared.inputs->write());
  draft.notes.stand_in_inputs.erase(model.name);
  if (!prepared.are_stand_ins) return;
  draft.notes.stand_in_inputs.insert(model.name);
  report.notes.push_back(
      fmt::format("{}: zeros stand in for sample inputs that had no data; --inputs FILE gives real ones", model.name));
}

}  // namespace

ChangeReport materialize(const Path& archive_path, const Path& output, const MaterializeOptions& options,
                         const Execution& execution) {
  spare_inputs(output, options.weights, archive_path);
  spare_inputs(output, {options.inputs, options.names.map});
  Job job(execution);
  CrcAudit audit;
  ChangeReport report;
  Archive archive = open_to_rewrite(archive_path, output, audit, job, report);
  const std::vector<size_t> models = archive.select_models(options.model);
  if (!options.inputs.empty() && (models.size() > 1 || !archive.models[models[0]].program)) {
    fail_usage("--inputs is for one exported program; {}",
               models.size() > 1 ? "choose it with --model" : "a compiled package keeps no sample inputs");
  }
  check_place_keys(archive, models, options);
  std::set<size_t> restructured;
  for (const size_t index : models) {
    if (std::ranges::any_of(archive.models[index].weights, &Weight::placeholder)) restructured.insert(index);
  }
  const ChangeSet changes = plan_fill(archive, models, options, &audit, report);

  ArchiveDraft draft(archive, changes.edits_by_storage(archive), report);
  for (const size_t index : models) {
    Model& model = archive.models[index];
    const Placement placement(model, options);
    std::optional<GraphRewrite> graph;
    if (move_model(archive, model, placement, graph, report)) restructured.insert(index);
    if (!graph) continue;
    if (!graph->is_empty())
      draft.put(model.graph_entry, {graph->apply(archive.container.require(model.graph_entry).bytes)});
    write_inputs(archive, model, placement, *graph, options.inputs, draft, report);
  }
  lay_out_weight_files(archive, restructured, draft, report);

  OutputFile file(output);
  report.bytes_written = draft.write(&file, job);
  audit.finish(job);
  changes.conclude(archive, models, {options.saturate, false}, report);
  job.check_cancelled();
  file.publish();
  return report;
}

}  // namespace pt2kit
