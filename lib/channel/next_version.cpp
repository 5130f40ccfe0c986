#include "lib/channel/next_version.h"

#include "formats/checkpoint/lora.h"
#include "formats/checkpoint/xor_delta.h"
#include "formats/packed/packed_file.h"
#include "formats/support/text.h"
#include "lib/channel/snapshot_writer.h"
#include "lib/channel/version_limit.h"
#include "lib/delta/delta_plan.h"
#include "lib/describe/graph_diff.h"
#include "lib/edit/replace_edit.h"
#include "lib/logical/logical_weights.h"

namespace pt2kit {
namespace {

DeltaOptions delta_options(const PublishOptions& options) {
  return {.model = options.model,
          .names = options.names,
          .ignore_unknown = options.ignore_unknown,
          .max_change = options.max_change};
}

void check_same_graph(Operation& operation, const std::shared_ptr<Channel>& channel, const Source& source,
                      const std::string& model, ChangeReport& report) {
  Location& newest = locate(operation, channel, channel->version({}));
  newest.needs_values = false;
  Faults faults;
  for (const std::string& line :
       graph_differences({open_if_archive(operation, newest), {}}, source, model, report.warnings))
    faults.add("{}", line);
  faults.advise("A channel is the history of one graph's weights; publish this to a new one.");
  faults.refuse_if_any(fmt::format("{} is not the model of {}", source.set.name, channel->name()));
}

/// A delta holds only the model's own weights, so replicas keep the other files of the newest snapshot.
std::optional<TargetFolder> folder_of(Operation& operation, Channel& channel, const Target& target) {
  const LogEntry base = channel.entry(channel.base_of(channel.version({})));
  const Snapshot snapshot = Snapshot::read(channel, channel.snapshot_of(base).value_or(StoredObject()));
  if (snapshot.files.size() < 2) return std::nullopt;
  TargetFolder folder;
  for (const Snapshot::Member& file : snapshot.files) folder.names.push_back(file.name);
  for (const Model& model : target.models) folder.weight_files.insert(model.name);  // A head is named after its file.
  folder.has_same = [&operation, files = snapshot.files](const std::string& name, const ByteSource& file) {
    const Snapshot::Member given = Snapshot::Member::of(name, file, operation.job());
    return std::ranges::any_of(files, [&](const Snapshot::Member& own) { return own.has_content_of(given); });
  };
  folder.open = [&channel, snapshot](const std::string& name) {
    const auto file = std::ranges::find(snapshot.files, name, &Snapshot::Member::name);
    return file == snapshot.files.end()
               ? nullptr
               : snapshot.open(channel, static_cast<size_t>(file - snapshot.files.begin()), name);
  };
  return folder;
}

void plan_source(Operation& operation, const std::shared_ptr<Channel>& channel, Plan& plan, const Path& given,
                 const PublishOptions& options) {
  Location& location = locate(operation, given);
  const Path& path = location.path;
  if (is_lora(path, operation.inputs())) fail_usage("{} is a LoRA adapter; publish it with --delta", path.string());
  Source source = open_source(operation, location, options.model, options.names.key);
  if (is_packed_delta(source.set) || is_xor_delta(source.set))
    fail_usage("{} is a delta; publish it with --delta", path.string());
  if (source.archive && !plan.source().is_checkpoint)
    check_same_graph(operation, channel, source, options.model, plan.report);
  const DeltaOptions as_delta = delta_options(options);
  DeltaPlanner planner(operation, plan, as_delta);
  for (const WeightId id : planner.add_whole(std::move(source.set))) {
    planner.faults().add("{}: the channel has it, and the source does not", planner.target().label_of(id));
    planner.faults().advise("If those weights have not changed, --delta publishes the others alone.");
  }
  planner.finish(fmt::format("cannot publish {} to {}", path.string(), channel->name()));
}

/// Gives every weight the values that it has in `version`, another version of the plan's channel.
void plan_replacement(Plan& plan, const Target& version) {
  const Target& target = plan.source();
  const std::vector<WeightId> ids = target.tensor_ids(plan.models);
  const auto describe = [](const Target& whose, WeightId id) {
    const Weight& weight = whose.at(id);
    return std::tuple(whose.label_of(id), weight.views.size(),
                      weight.views.empty() ? DType::uint8 : weight.views[0].dtype, weight.meta.layout.shape);
  };
  if (ids != version.tensor_ids(version.select_models({})) ||
      std::ranges::any_of(ids, [&](WeightId id) { return describe(target, id) != describe(version, id); }))
    fail_wrong_base("{} does not hold the same tensors as {}", target.name, version.name);
  for (const WeightId id : ids) {
    if (version.at(id).views.empty()) continue;
    const Tensor values = version.values_of(version.at(id).views[0]);
    plan.changes.push_back({.id = id,
                            .edit = std::make_shared<ReplaceEdit>(ValueReader{values, values.dtype}),
                            .source = version.name,
                            .source_name = version.at(id).name,
                            .from = values.dtype,
                            .elements = static_cast<uint64_t>(values.count())});
  }
}

/// A revert is not held to `--max-change`. Deltas that come with it are judged against the version that it restores.
void plan_revert(Operation& operation, const std::shared_ptr<Channel>& channel, Plan& plan,
                 const Publication& publication, const PublishOptions& options) {
  const OpenTarget opened = open_model(operation, locate(operation, channel, channel->version(publication.reverted)));
  const Target& old = opened.weights();
  plan_replacement(plan, old);
  plan.provenance.version = publication.reverted;
  plan.provenance.adapters = old.provenance.adapters;
  if (!options.max_change || publication.deltas.empty()) return;
  Plan on_old(old, plan.models);
  on_old.is_named_by_caller = true;
  plan_deltas(operation, on_old, publication.deltas, delta_options(options));
  judge_change(on_old, operation.job());
}

}  // namespace

std::optional<std::string> plan_next_version(Operation& operation, const std::shared_ptr<Channel>& channel, Plan& plan,
                                             const Publication& publication, const PublishOptions& options) {
  plan.is_named_by_caller = true;
  plan.list_folder = [&operation, channel, &plan] { return folder_of(operation, *channel, plan.source()); };
  if (publication.reverted) plan_revert(operation, channel, plan, publication, options);
  if (!publication.source.empty()) plan_source(operation, channel, plan, publication.source, options);
  if (publication.deltas.empty()) return std::nullopt;
  const std::optional<std::string> base = plan.provenance.version;
  plan_deltas(operation, plan, publication.deltas, delta_options(options));
  if (publication.reverted) plan.max_change.reset();
  return plan.provenance.version == base ? std::nullopt : plan.provenance.version;
}

}  // namespace pt2kit
