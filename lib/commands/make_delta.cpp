#include "lib/commands/report_json.h"
#include "lib/commands/requests.h"

namespace pt2kit {

void MakeDeltaRequest::declare(OptionSet& set) {
  set.text("OLD", "", old_path, "An archive or a checkpoint", OptionSet::Times::required);
  set.text("NEW", "", new_path, "An archive or a checkpoint", OptionSet::Times::required);
  set.text("-o,--output", "DELTA", output, "The delta to write", OptionSet::Times::required);
  set.text("--like", "TARGET", options.like, "Cast or quantize both sides as this archive or checkpoint is");
  set.text("--base-version", "TEXT", options.base_version, "The version that the delta applies to");
  set.text("--new-version", "TEXT", options.version, "The version that applying it records");
  set.values(options);
  set.recipe(options);
  set.name_rules(options.names);
  set.ties(options.names);
  set.model(options.model);
}

void MakeDeltaRequest::run(const Execution& execution) {
  report = make_delta(old_path, new_path, output, options, execution);
}

Json MakeDeltaRequest::json() const {
  return {{"output", output.string()},
          {"bytes_written", report.bytes_written},
          {"weight_bytes", report.weight_bytes},
          {"warnings", report.warnings},
          {"delta", json_delta(report.delta)},
          {"quantized", json_changes({.changes = report.quantized}, {}).at("changes")}};
}

}  // namespace pt2kit
