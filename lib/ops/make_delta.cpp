#include "pt2kit/make_delta.h"

#include <algorithm>

#include "formats/checkpoint/checkpoint.h"
#include "lib/describe/delta_info.h"
#include "lib/describe/graph_diff.h"
#include "lib/pack/delta_sides.h"
#include "lib/pack/packer.h"

namespace pt2kit {

MakeDeltaReport make_delta(const Path& old_path, const Path& new_path, const Path& output,
                           const MakeDeltaOptions& options, const Execution& execution) {
  return operate(execution, OnDamage::fail, [&](Operation& operation) {
    operation.follow(options, options.names.exclude);
    const Source before = open_weights(operation, locate(operation, old_path), options.model, options.names.key);
    const Source after = open_weights(operation, locate(operation, new_path), options.model, options.names.key);
    MakeDeltaReport report;
    Faults faults;
    for (const std::string& line : graph_differences(before, after, options.model, report.warnings))
      faults.add("{}", line);
    faults.refuse_if_any(fmt::format("a delta cannot carry the change from {} to {}", before.set.name, after.set.name));
    DeltaSides sides(operation, before, after, options);
    operation.inherit_permissions();
    Packing packing = sides.packing();
    report.weight_bytes = packing.weight_bytes;

    Metadata metadata = sides.adapter_records();
    if (!options.base_version.empty()) metadata[kBaseVersionKey] = options.base_version;
    if (!options.version.empty()) metadata[kVersionKey] = options.version;
    std::vector<std::string> files;
    for (const FileChange& file : packing.files) files.push_back(file.name);
    const WrittenDelta written =
        write_packed(operation.create(output), std::move(packing), std::move(metadata), operation.job());
    report.bytes_written = written.bytes;
    operation.finish(report.warnings, [&] {
      const ChangeReport changes = sides.conclude();
      report.warnings.insert(report.warnings.begin(), changes.warnings.begin(), changes.warnings.end());
      std::ranges::copy_if(changes.changes, std::back_inserter(report.quantized),
                           [](const TensorChange& change) { return !change.scheme.empty(); });
      report.delta = explain_packed(written.tables);
      report.delta.base_version = options.base_version;
      report.delta.files = files;
      report.delta.version = options.version;
    });
    return report;
  });
}

}  // namespace pt2kit
