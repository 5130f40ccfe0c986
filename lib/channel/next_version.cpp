#include "lib/channel/next_version.h"

#include "formats/checkpoint/lora.h"
#include "formats/checkpoint/xor_delta.h"
#include "formats/support/text.h"
#include "lib/channel/published_files.h"
#include "lib/channel/snapshot_writer.h"
#include "lib/channel/whole_weights.h"
#include "lib/describe/graph_diff.h"
#include "lib/logical/logical_weights.h"
#include "lib/logical/weight_spans.h"
#include "lib/match/folding.h"
#include "lib/plan/delta_plan.h"
#include "lib/plan/planned_values.h"
#include "lib/sink/packed_output.h"

namespace pt2kit {
namespace {

DeltaOptions delta_options(const PublishOptions& options) {
  return {.model = options.model,
          .names = options.names,
          .saturate = options.saturate,
          .allow_nan = options.allow_nan,
          .ignore_unknown = options.ignore_unknown,
          .strict = options.strict,
          .recipe = options.recipe,
          .max_change = options.max_change};
}

void check_same_graph(Operation& operation, const std::shared_ptr<Channel>& channel, const Source& source,
                      const std::string& model, ChangeReport& report) {
  Location& newest = locate(operation, channel, channel->version({}));
  newest.needs_values = false;
  Faults faults;
  for (const std::string& line :
       graph_differences({open_if_archive(operation, newest.path), {}}, source, model, report.warnings))
    faults.add("{}", line);
  faults.advise("A channel is the history of one graph's weights; publish this to a new one.");
  faults.refuse_if_any(fmt::format("{} is not the model of {}", source.set.name, channel->name()));
}

/// A delta holds only weights, so replicas keep the other files of the first version.
void warn_of_companions(Operation& operation, Channel& channel, const Path& path, const std::string& key,
                        ChangeReport& report) {
  if (!operation.inputs().is_folder(path)) return;
  const Checkpoint checkpoint = describe_checkpoint(operation, path, key);
  const LogEntry base = channel.entry(channel.base_of(channel.version({})));
  const Snapshot snapshot = Snapshot::read(channel, channel.snapshot_of(base).value_or(StoredObject()));
  if (snapshot.files.size() < 2) return;
  std::vector<std::string> differing;
  for (const Path& name : choose_published_files(operation.inputs(), checkpoint, {}).files) {
    if (matches_any({"*.index.json", "README.md"}, name.string())) continue;
    const Bytes file = operation.inputs().peek(parent_folder(checkpoint.lead) / name);
    if (std::ranges::count(snapshot.files, Snapshot::Member::of(name.string(), *file, operation.job())) == 0)
      differing.push_back(name.string());
  }
  if (!differing.empty())
    report.warnings.push_back(
        "only weights are published, so replicas keep the first version's other files, and these are new or differ: " +
        printable(first_few(differing)));
}

void plan_source(Operation& operation, const std::shared_ptr<Channel>& channel, Plan& plan, const Path& given,
                 const PublishOptions& options) {
  const Path path = locate(operation, given).path;
  if (is_lora(path, operation.inputs())) fail_usage("{} is a LoRA adapter; publish it with --delta", path.string());
  Source source = open_source(operation, path, options.model, options.names.key);
  if (is_packed_delta(source.set) || is_xor_delta(source.set))
    fail_usage("{} is a delta; publish it with --delta", path.string());
  std::vector<WeightId> settled;
  if (source.archive && !plan.source().is_checkpoint)
    check_same_graph(operation, channel, source, options.model, plan.report);
  if (!source.archive) warn_of_companions(operation, *channel, path, options.names.key, plan.report);
  TensorSet set = mapped_for(plan.source(), plan.models, std::move(source.set), options.names, operation.inputs());
  plan_delta(operation, plan, delta_of_whole(std::move(set), plan, options.names, false, settled),
             delta_options(options));
  if (!options.names.only.empty() || !options.names.exclude.empty()) return;
  Faults faults;
  for (const std::string& name : weights_left_out(plan, settled))
    faults.add("{}: the channel has it, and the source does not", name);
  faults.advise("--delta publishes some of the weights, and keeps the others.");
  faults.refuse_if_any(fmt::format("{} is not all of the model of {}", path.string(), channel->name()));
}

/// Those that are edited, and those that overlap them. Any whose bytes may change must be listed, or the next delta's
/// hashes would not follow from this one's.
std::vector<WeightId> weights_to_pack(const Plan& plan) {
  const Target& target = plan.source();
  std::set<WeightId> edited;
  for (const Change& change : plan.changes) {
    if (change.elements > 0 || change.form == Form::packed) edited.insert(change.id);
  }
  const WeightSpans spans(target, {edited.begin(), edited.end()});
  std::vector<WeightId> ids = target.tensor_ids(target.select_models({}));
  std::erase_if(ids, [&](WeightId id) {
    return target.at(id).homes.empty() || (!edited.contains(id) && !spans.overlapping(id));
  });
  return ids;
}

}  // namespace

std::optional<std::string> plan_next_version(Operation& operation, const std::shared_ptr<Channel>& channel, Plan& plan,
                                             const Publication& publication, const PublishOptions& options) {
  plan.is_named_by_caller = true;
  plan.policy.max_change = options.max_change;
  if (publication.reverted) {
    plan_replacement(
        plan, open_model(operation, locate(operation, channel, channel->version(publication.reverted)).path).weights());
    plan.notes.version = publication.reverted;
  }
  if (!publication.source.empty()) plan_source(operation, channel, plan, publication.source, options);
  if (publication.deltas.empty()) return std::nullopt;
  const std::optional<std::string> base = plan.notes.version;
  plan_deltas(operation, plan, publication.deltas, delta_options(options));
  if (!publication.reverted && channel->version({}).number > 1 &&
      std::ranges::count(plan.changes, Form::lora, &Change::form) > 0)
    plan.report.warnings.push_back(
        fmt::format("the adapter is added to version {}, on top of any that was merged before; --revert VERSION beside "
                    "--delta adds it to that one instead",
                    printable(base.value_or(""))));
  return plan.notes.version == base ? std::nullopt : plan.notes.version;
}

uint64_t write_change(const OutputFile& file, const Plan& plan, const std::string& version, Job& job) {
  const Target& target = plan.source();
  const LogicalWeights logical(target);
  PlannedValues planned(plan, PlannedValues::Tallies::counted);
  Packing packing;
  for (const WeightId id : weights_to_pack(plan)) {
    const Tensor present = target.values_of(target.at(id).homes[0]);
    packing.add(target.label_of(id), {.before = {present, present.dtype},
                                      .after = {planned.of(id), present.dtype},
                                      .is_cache = logical.is_cache(id)});
  }
  write_packed(file, packing, {{kBaseVersionKey, target.notes.version.value_or("")}, {kVersionKey, version}}, job);
  uint64_t changed = 0;
  for (const PackedTensor& tensor : packing.tensors) {
    for (const PackedChunk& chunk : tensor.chunks) changed += chunk.changed;
  }
  return changed;
}

}  // namespace pt2kit
