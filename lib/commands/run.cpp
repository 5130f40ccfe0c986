#include "formats/support/fail.h"
#include "lib/commands/report_json.h"
#include "lib/commands/requests.h"

namespace pt2kit {

void RunRequest::declare(OptionSet& set) {
  ForwardOptions& forward = options.forward;
  set.text("ARCHIVE", "", archive, "An archive; a compiled package's code is run", OptionSet::Times::required);
  set.list("--delta", "DELTA", options.deltas, "Apply it in memory first");
  set.text("--against", "OTHER", options.against, "Compare with this archive, module by module");
  set.text("-o,--output", "OUT", forward.save_outputs, "Write the outputs as safetensors");
  set.text("--expect", "FILE", forward.expect_outputs, "Exit 1 if the outputs differ from these");
  set.number("--rtol", rtol, "Relative tolerance; by default, 1e-4");
  set.number("--atol", atol, "Absolute tolerance for --expect; by default, 1e-5");
  set.flag("--allow-masks", options.allow_masks, "Pass infinities that the graph writes on purpose");
  set.html(options.html);
  set.forward(options.load, options.delta, forward);
}

void RunRequest::run(const Execution& execution) {
  ForwardOptions& forward = options.forward;
  if (atol && forward.expect_outputs.empty()) fail_usage("--atol needs --expect FILE");
  if (rtol && forward.expect_outputs.empty() && options.against.empty())
    fail_usage("--rtol needs --against OTHER or --expect FILE");
  forward.atol = atol.value_or(forward.atol);
  forward.rtol = rtol.value_or(forward.rtol);
  share_with_delta(options.load, options.delta);
  report = pt2kit::run(archive, options, execution);
}

Json RunRequest::json() const {
  Json outputs = Json::array();
  for (const RunOutput& output : report.outputs)
    outputs.push_back(
        {{"dtype", output.dtype}, {"shape", output.shape}, {"nan", output.nan}, {"infinite", output.infinite}});
  Json modules = Json::array();
  for (const ModuleError& module : report.modules)
    modules.push_back(
        {{"name", module.name}, {"relative_error", json_number(module.relative_error)}, {"calls", module.calls}});
  Json fault;
  if (const auto& first = report.first_fault) {
    fault = {{"node", first->node},
             {"operator", first->operator_name},
             {"module", first->module},
             {"source", first->source.empty() ? Json() : Json(first->source)}};
  }
  return {{"passed", report.passed()},
          {"failures", report.failures},
          {"first_fault", std::move(fault)},
          {"first_divergence", report.first_divergence ? Json(*report.first_divergence) : Json()},
          {"seconds", report.seconds},
          {"outputs", std::move(outputs)},
          {"modules", std::move(modules)},
          {"warnings", report.warnings}};
}

}  // namespace pt2kit
