#include "lib/channel/next_version.h"

#include "formats/checkpoint/lora.h"
#include "formats/checkpoint/xor_delta.h"
#include "formats/packed/packed_file.h"
#include "formats/support/text.h"
#include "lib/channel/version_files.h"
#include "lib/delta/delta_plan.h"
#include "lib/describe/graph_diff.h"
#include "lib/open/open_target.h"

namespace pt2kit {
namespace {

DeltaOptions delta_options(const PublishOptions& options) {
  return {.model = options.model,
          .names = options.names,
          .ignore_unknown = options.ignore_unknown,
          .max_change = options.max_change};
}

constexpr const char* kSnapshotAdvice = "--snapshot publishes a model that has other shapes, names or another graph.";

void plan_source(Operation& operation, const std::shared_ptr<Channel>& channel, const LogEntry& base, Plan& plan,
                 const Publication& publication, const PublishOptions& options) {
  Location& location = locate(operation, publication.source);
  const Path& path = location.path;
  if (is_lora(path, operation.inputs())) fail_usage("{} is a LoRA adapter; publish it with --delta", path.string());
  Source source = open_source(operation, location, options.model, options.names.key);
  if (is_packed_delta(source.set) || is_xor_delta(source.set))
    fail_usage("{} is a delta; publish it with --delta", path.string());
  if (source.archive && !plan.source().is_checkpoint) {
    Faults faults;
    for (const std::string& line : graph_changes(operation, channel, base, source, options.model, plan.report.warnings))
      faults.add("{}", line);
    faults.advise(kSnapshotAdvice);
    faults.refuse_if_any(fmt::format("{} is not the model of {}", source.set.name, channel->name()));
  }
  const Path folder = source.set.is_folder && source.set.chosen_model.empty() && options.model.empty()
                          ? parent_folder(lead_of(operation, location))
                          : Path();
  const DeltaOptions as_delta = delta_options(options);
  DeltaPlanner planner(operation, plan, as_delta);
  for (const WeightId id : planner.add_whole(std::move(source.set))) {
    planner.faults().add("{}: the channel has it, and the source does not", planner.target().label_of(id));
    planner.faults().advise("If those weights have not changed, --delta publishes the others alone.");
  }
  planner.faults().advise(kSnapshotAdvice);
  planner.finish(fmt::format("cannot publish {} to {}", path.string(), channel->name()));
  plan_published_files(operation, plan, folder, publication.version.source_files, options);
}

}  // namespace

void plan_next_version(Operation& operation, const std::shared_ptr<Channel>& channel, const LogEntry& base, Plan& plan,
                       const Publication& publication, const PublishOptions& options) {
  plan.is_named_by_caller = true;
  if (!publication.source.empty()) return plan_source(operation, channel, base, plan, publication, options);
  if (!publication.deltas.empty()) plan_deltas(operation, plan, publication.deltas, delta_options(options));
  if (!publication.reverted) plan_published_files(operation, plan, {}, publication.version.source_files, options);
}

std::vector<WeightId> plan_slices(Operation& operation, Plan& plan, const Publication& publication,
                                  const PublishOptions& options) {
  plan.is_named_by_caller = true;
  const DeltaOptions as_delta = delta_options(options);
  DeltaPlanner planner(operation, plan, as_delta);
  const std::vector<WeightId> lacking =
      planner.add_whole(open_source(operation, locate(operation, publication.source), {}, {}).set);
  planner.faults().advise(kSnapshotAdvice);
  planner.finish(fmt::format("cannot publish {} to {}", publication.source.string(), plan.source().name));
  return lacking;
}

std::vector<std::string> graph_changes(Operation& operation, const std::shared_ptr<Channel>& channel,
                                       const LogEntry& base, const Source& source, const std::string& model,
                                       std::vector<std::string>& warnings) {
  return graph_differences({open_if_archive(operation, locate(operation, channel, base, Needs::names)), {}}, source,
                           model, warnings);
}

}  // namespace pt2kit
