#include "lib/commands/report_json.h"
#include "lib/commands/requests.h"

namespace pt2kit {

void ExtractRequest::declare(OptionSet& set) {
  set.text("ARCHIVE", "", source, "A .pt2 file or its folder, or a checkpoint", OptionSet::Times::required);
  set.text("-o,--output", "OUT", output, "The file to write, or a folder to write it in", OptionSet::Times::required);
  set.text("--dtype", "DTYPE", options.dtype, "Cast floating tensors, apart from scalars");
  set.option("--max-shard-size", "BYTES", "Split between tensors at this size, with an index",
             OptionSet::Times::optional,
             [this](const std::string& size) { options.max_shard_bytes = std::max<uint64_t>(parse_size(size), 1); });
  set.flag("--dequantize", options.dequantize, "Write quantized weights as floats");
  set.flag("--no-weights", options.no_weights, "Write only the config, tokenizer and other files");
  set.values(options);
  set.name_rules(options.names);
  set.shard(options.shard);
  set.model(options.model);
}

void ExtractRequest::run(const Execution& execution) { report = extract(source, output, options, execution); }

Json ExtractRequest::json() const { return json_changes(report, output); }

}  // namespace pt2kit
