#include "pt2kit/run.h"

#include "lib/benchmark/input_set.h"
#include "lib/forward/forward_outputs.h"
#include "lib/forward/model_run.h"
#include "lib/open/open_target.h"
#include "lib/page/pages.h"

namespace pt2kit {
namespace {

/// The other model goes to the same devices. It keeps its own weights, unless it lacks some.
LoadOptions load_for_reference(Operation& operation, const RunOptions& options) {
  const OpenTarget opened = open_archive_target(operation, locate(operation, options.against), {});
  const Archive& other = opened.archive();
  LoadOptions load;
  if (other.models.size() > 1) load.model = options.load.model;
  load.device = options.load.device;
  load.place = options.load.place;
  load.verify = options.load.verify;
  load.allow_nan = options.load.allow_nan;
  if (std::ranges::none_of(other.tensor_ids(other.select_models(load.model)),
                           [&](WeightId id) { return other.at(id).is_missing(); }))
    return load;
  if (!options.load.weights.empty() && options.deltas.empty())
    operation.warn(
        fmt::format("{} has placeholders, so it takes --weights too, and only the graphs can differ", other.name));
  return options.load;
}

}  // namespace

RunReport run(const Path& archive, const RunOptions& options, const Execution& execution) {
  const Execution quiet{execution.threads, {}, execution.cancel};
  return operate(quiet, OnDamage::ignore, [&](Operation& operation) {
    if (options.load.shard.count != 0) fail_usage("a run needs whole tables, so it cannot be combined with --shard");
    if (!(options.forward.atol >= 0) || !(options.forward.rtol >= 0))
      fail_usage("--atol and --rtol must not be negative");
    open_inputs(operation, archive,
                {.load = options.load, .deltas = options.deltas, .delta = options.delta, .forward = options.forward});
    const LoadOptions reference = options.against.empty() ? LoadOptions() : load_for_reference(operation, options);
    const OutputFile* saved =
        options.forward.save_outputs.empty() ? nullptr : &operation.create(options.forward.save_outputs);
    const OutputFile* page = options.html.empty() ? nullptr : &operation.create(options.html);

    RunReport report;
    const std::vector<HostTensor> outputs = run_and_judge(archive, options, reference, quiet, report);
    if (saved != nullptr) save_outputs(outputs, *saved, operation.job());
    if (page != nullptr) page->write(0, as_bytes(run_page(archive, options, report)));
    operation.finish(report.warnings);
    return report;
  });
}

}  // namespace pt2kit
