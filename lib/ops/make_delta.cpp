#include "pt2kit/make_delta.h"

#include "formats/checkpoint/checkpoint.h"
#include "lib/describe/delta_info.h"
#include "lib/describe/graph_diff.h"
#include "lib/sink/packed_output.h"

namespace pt2kit {

MakeDeltaReport make_delta(const Path& old_path, const Path& new_path, const Path& output,
                           const MakeDeltaOptions& options, const Execution& execution) {
  return operate(execution, OnDamage::fail, [&](Operation& operation) {
    Source before = open_weights(operation, old_path, options.model, options.names.key);
    Source after = open_weights(operation, new_path, options.model, options.names.key);

    MakeDeltaReport report;
    Packing packing = plan_packing(operation, before, after,
                                   graph_differences(before, after, options.model, report.warnings), options);
    Metadata metadata;
    if (!options.base_version.empty()) metadata[kBaseVersionKey] = options.base_version;
    if (!options.version.empty()) metadata[kVersionKey] = options.version;
    report.bytes_written = write_packed(operation.create(output), packing, std::move(metadata), operation.job());
    operation.finish(report.warnings, [&] {
      judge(packing, options.saturate);
      report.warnings.insert(report.warnings.begin(), packing.warnings.begin(), packing.warnings.end());
      report.weight_bytes = packing.weight_bytes;
      report.quantized = quantized_changes(packing);
      report.delta = explain_packed({nullptr, packing.listed_tensors()});
      report.delta.base_version = options.base_version;
      report.delta.version = options.version;
    });
    return report;
  });
}

}  // namespace pt2kit
