// The way of a `PublishAttempt` that commits the parts that some ranks have written.

#include "formats/support/text.h"
#include "lib/channel/parts/part_set.h"
#include "lib/channel/publish_attempt.h"
#include "lib/channel/version_files.h"

namespace pt2kit {
namespace {

/// A checkpoint's files of weights, each with its own header and the tensors of the parts.
std::vector<SnapshotFile> assembled_shards(const Checkpoint& checkpoint, const PartSet& parts, Job& job) {
  std::vector<std::map<uint64_t, SafetensorsItem>> tensors(checkpoint.shards.size());
  const StoredTensors stored(checkpoint);
  for (const auto& [id, tied] : stored.all()) {
    const StorageView& view = checkpoint.at(id).views[0];
    const Storage& storage = checkpoint.storages[view.storage];
    tensors.at(storage.entry)[storage.offset] = {checkpoint.label_of(id), view.dtype, view.layout.shape};
  }
  std::vector<SnapshotFile> files;
  for (const Checkpoint::Shard& shard : checkpoint.shards) {
    const std::map<uint64_t, SafetensorsItem>& own = tensors[files.size()];
    std::vector<SafetensorsItem> items;
    for (const auto& [offset, item] : own) items.push_back(item);
    const Bytes header = slice(shard.bytes, 0, own.empty() ? shard.bytes->size() : own.begin()->first);
    files.push_back(parts.assembled_file(shard.name, header, items, job));
    // A shard may hold a stray copy of a tensor that the index puts in another shard, and no rank writes that.
    if (Snapshot::Member{.size = header->size(), .assembly = files.back().assembly}.file_size() != shard.bytes->size())
      return {};
  }
  return files;
}

}  // namespace

// An entry may change any earlier entry, so parts survive a revert or another trainer's step that came between. That
// is right only if the parts give everything that the other entry could have changed.
void PublishAttempt::check_parts_may_follow(const LogEntry& base, const PartSet& parts) const {
  if (base.hash != parts.first().base_hash)
    fail_conflict("{} no longer has the version that these parts change; was a backup restored?", channel_->name());
  if (base.number == end_.number) return;
  const bool is_complete = !parts.spares_tensors() && end_.last && end_.last->files_at == base.files_at;
  if (!is_complete || options_.max_change || base.number < channel_->newest_prune().first)
    fail_conflict("another publisher added a version to {} after {}, which these parts change", channel_->name(),
                  printable(base.version));
}

bool PublishAttempt::assemble_snapshot(const LogEntry& base, const PartSet& parts, const Plan& plan,
                                       EntryWriter& writer) {
  if (!parts.has_snapshots()) return false;
  const OpenTarget opened = open_model(operation_, locate(operation_, channel_, base, Needs::names));
  const auto& checkpoint = std::get<Checkpoint>(opened.content);
  std::vector<SnapshotFile> files = assembled_shards(checkpoint, parts, operation_.job());
  if (files.empty()) return false;
  add_other_files(operation_, opened, plan, files);
  writer.set_snapshot(write_snapshot(writer.batch, files, operation_.job()));
  return true;
}

std::optional<PublishReport> PublishAttempt::from_parts(const PartSet& parts) {
  const NewVersion& version = publication_.version;
  const LogEntry base = channel_->entry(parts.first().base);
  check_parts_may_follow(base, parts);
  if (!memory_.layout || !memory_.layout->fits(*channel_, base)) memory_.layout.emplace(operation_, channel_, base);
  const Target& target = memory_.layout->target();
  parts.check_cover(target, memory_.layout->tensors());

  Plan plan(target, target.select_models(options_.model));
  ChangeReport& report = plan.report;
  if (options_.max_change && parts.has_deltas()) parts.check_change(target, *options_.max_change, report.notes);
  if (options_.max_change && !parts.has_deltas() && !version.snapshot)
    fail_damaged("{} is damaged, so --max-change cannot be measured; publish with --snapshot", channel_->name());
  const std::optional<std::string> damage = damage_in([&] {
    memory_.stored.move_to(*channel_, base);
    memory_.stored.check_some(*channel_);
  });
  if (damage) memory_.stored.take_files(files_of_version(*channel_, base));
  plan.list_folder = [&] { return memory_.stored.folder(*channel_, target); };
  plan_published_files(operation_, plan, {}, version.source_files, options_);

  LogEntry entry = parts.has_deltas() ? base.successor(end_.number + 1) : entry_with_no_source();
  entry.kind = base.kind;
  entry.adapters = parts.adapters();
  name_entry(entry, std::nullopt);
  const bool repeats_base = base.number == end_.number && repeats_newest(base, entry);
  const bool wants_snapshot = version.snapshot || version.adds_snapshot;
  EntryWriter writer(channel_to_write(), std::move(entry));
  writer.values_changed = parts.values_changed();
  operation_.finish(report.warnings);
  if (repeats_base && !wants_snapshot && parts.has_deltas() && writer.values_changed == 0 && plan.files.empty()) {
    writer.stand_on(base);
    return conclude(writer, std::move(report));
  }

  if (parts.has_deltas()) writer.set_delta(parts.write_delta(writer.batch), *channel_, plan.files, operation_.job());
  if (!assemble_snapshot(base, parts, plan, writer)) {
    if (!parts.has_deltas())
      fail_damaged("{} is damaged, and only whole weights from one process can mend it", target.name);
    // The ranks are asked for a snapshot when one is due. The committer writes it if they cannot, or long have not.
    const bool can_ask_ranks = target.is_checkpoint && !parts.spares_tensors();
    if (!version.dry_run && (wants_snapshot || is_snapshot_due(*channel_, writer.entry, can_ask_ranks ? 2 : 1))) {
      writer.batch.wait_for_objects();
      writer.set_snapshot(write_new_snapshot(operation_, channel_, writer.entry, writer.batch));
    }
  }
  if (damage && !writer.entry.snapshot) report.warnings.push_back(*damage + ". The next snapshot mends the channel");
  const bool is_due = !writer.entry.snapshot && (damage || is_snapshot_due(*channel_, writer.entry, 0.95));
  writer.commit(report.warnings);
  std::optional<PublishReport> result = conclude(writer, std::move(report), parts.deltas());
  if (result) result->is_snapshot_due = is_due;
  return result;
}

}  // namespace pt2kit
