#include "lib/commands/report_json.h"
#include "lib/commands/requests.h"

namespace pt2kit {

void ExternalizeRequest::declare(OptionSet& set) {
  set.text("ARCHIVE", "", archive, "A .pt2 file or its folder", OptionSet::Times::required);
  set.text("-o,--output", "OUT", output, "The archive to write", OptionSet::Times::required);
  set.option("--min-size", "BYTES", "Move tensors this large; with no --match, 16MiB", OptionSet::Times::optional,
             [this](const std::string& size) { options.min_bytes = parse_size(size); });
  set.list("--match", "GLOB", options.match, "Move the tensors that match");
  set.text("--to", "FILE", options.to, "Move them to a safetensors file instead");
  set.checks(options);
  set.model(options.model);
}

void ExternalizeRequest::run(const Execution& execution) { report = externalize(archive, output, options, execution); }

Json ExternalizeRequest::json() const { return json_changes(report, output); }

}  // namespace pt2kit
