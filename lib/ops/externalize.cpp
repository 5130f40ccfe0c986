#include "pt2kit/externalize.h"

#include "formats/checkpoint/checkpoint.h"
#include "lib/extract/externalize_plan.h"
#include "lib/open/source.h"
#include "lib/sink/safetensors_output.h"
#include "lib/sink/sink.h"

namespace pt2kit {

ChangeReport externalize(const Path& archive, const Path& output, const ExternalizeOptions& options,
                         const Execution& execution) {
  return operate(execution, OnDamage::fail, [&](Operation& operation) {
    if (is_same_file(options.to, output) || is_same_file(options.to, archive))
      fail_usage("--to {} is the archive or the output; give the weights a file of their own", options.to.string());
    operation.follow(options);
    const OpenTarget target = open_archive_target(operation, locate(operation, archive), Destination::file(output));
    operation.inherit_permissions();
    Plan plan(target.archive(), target.archive().select_models(options.model));
    if (!options.to.empty()) spare_placeholder_values(options.to, target.archive());
    std::vector<OutputTensor> leaving = plan_externalize(plan, options);
    if (!options.to.empty()) {
      // The weights are created, and so published, first: the output may replace the only archive that has them.
      Metadata metadata = drop_tied(leaving);
      if (plan.provenance.version) metadata[kTakenFromVersionKey] = *plan.provenance.version;
      if (!plan.provenance.adapters.empty()) metadata[kAdaptersKey] = dump_json(plan.provenance.adapters.json());
      plan.report.bytes_written =
          write_safetensors(operation.create(options.to), leaving, std::move(metadata), operation.job());
    }
    return carry_out(operation, plan, *sink_for(target));
  });
}

}  // namespace pt2kit
