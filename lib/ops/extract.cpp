#include "pt2kit/extract.h"

#include "lib/extract/sharding.h"
#include "lib/logical/find_quantized.h"
#include "lib/match/tensor_map.h"
#include "lib/match/ties.h"
#include "lib/sink/checkpoint_output.h"

namespace pt2kit {

ChangeReport extract(const Path& source_path, const Path& output, const ExtractOptions& options,
                     const Execution& execution) {
  const bool by_rank = asks_for_shard(options.shard);
  return operate(execution, by_rank ? OnDamage::ignore : OnDamage::fail, [&](Operation& operation) {
    refuse_named_ties(options.names);
    if (by_rank && options.max_shard_bytes != 0) fail_usage("--shard and --max-shard-size cannot be combined");
    operation.follow(options, options.names.exclude);
    Source source = open_weights(operation, locate(operation, source_path), options.model, options.names.key);
    operation.inherit_permissions();
    if (options.dequantize)
      source.set = dequantized(source.set, find_quantized(source.set), [](const QuantizedWeight&) { return true; });
    source.set = mapped(std::move(source.set), options.names.map, operation.inputs());
    Extraction extraction = plan_extraction(source, options);
    const Path path = checkpoint_path(output, options.shard);
    if (source.archive) spare_placeholder_values(path, *source.archive);
    write_checkpoint(operation, path, options.max_shard_bytes, extraction);
    operation.finish(extraction.report.warnings, [&] { judge(extraction, options); });
    return std::move(extraction.report);
  });
}

}  // namespace pt2kit
