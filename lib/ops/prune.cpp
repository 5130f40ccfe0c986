#include "formats/channel/route.h"
#include "lib/channel/snapshot_writer.h"
#include "lib/channel/sweep.h"
#include "lib/open/location.h"

namespace pt2kit {
namespace {

/// A snapshot takes room before the grace period frees any, and a prune after each step would write one each time. So a
/// snapshot must free half as much again as it takes.
bool is_worth_a_snapshot(Channel& channel, const PruneRecord& prune, const LogEntry& first) {
  constexpr size_t kMostSnapshots = 100;
  const Origin origin = origin_of(channel, first, prune);
  if (prune.snapshots.size() >= kMostSnapshots ||
      2 * (first.delta_bytes - origin.base->delta_bytes) < first.snapshot_bytes)
    return false;
  PruneRecord with_it = prune;
  with_it.snapshots.push_back({first.number, first.hash, {}});
  return bytes_needed_after(channel, prune) - bytes_needed_after(channel, with_it) >= first.snapshot_bytes / 2 * 3;
}

void add_snapshot_if_worth_it(Operation& operation, const std::shared_ptr<Channel>& channel, PruneRecord& prune,
                              Batch& batch) {
  try {
    // Later entries pass over a bare revert, so its snapshot belongs to the entry that it restores.
    const LogEntry& first = channel->entry(channel->entry(prune.first).successor(0).from);
    if (!is_worth_a_snapshot(*channel, prune, first)) return;
    const StoredObject manifest = write_new_snapshot(operation, channel, first, batch).manifest;
    prune.snapshots.push_back({first.number, first.hash, manifest});
  } catch (const Error& error) {
    // The prune frees less without the snapshot, which is still better than nothing on a full disk.
    if (error.kind() != ErrorKind::io && error.kind() != ErrorKind::damaged) throw;
    channel->store().abandon({});
  }
}

/// Reads a snapshot that is about to be the only way to the oldest version.
void check_new_origin(Operation& operation, Channel& channel, const PruneRecord& last, const PruneRecord& next) {
  std::optional<Origin> origin;
  damage_in([&] { origin = origin_of(channel, channel.entry(next.first), next); });
  if (!origin || !origin->base->snapshot || origin->base->number <= last.first) return;
  if (const auto damage = damage_in([&] { Snapshot::read(channel, origin->manifest).check(channel, operation.job()); }))
    fail_damaged("{}. Publish with --snapshot, and then keep no version before that one", *damage);
}

/// Returns false if another prune came first.
bool give_up_versions(Operation& operation, const std::shared_ptr<Channel>& channel, uint64_t keep,
                      PruneReport& report) {
  const PruneRecord last = channel->newest_prune();
  const uint64_t newest = channel->version({}).number;
  PruneRecord prune{.number = channel->prunes_end().number + 1,
                    .first = std::max(last.first, newest - std::min(keep, newest) + 1),
                    .snapshots = last.snapshots};
  if (prune.first == last.first && !channel->prunes_end().damage) return true;
  std::erase_if(prune.snapshots, [&](const PruneRecord::Snapshot& old) {
    const std::string key = channel->key_of(key_below(kObjectsFolder, old.manifest.name));
    return !channel->store().size_of(key) && !channel->store().has_denied(key);
  });
  check_new_origin(operation, *channel, last, prune);
  Batch batch(channel.get(), Batch::Kind::prune, prune.number);
  add_snapshot_if_worth_it(operation, channel, prune, batch);
  prune.time = time_now();
  if (!batch.commit(prune)) return false;
  std::set<uint64_t> still_tagged;
  for (const TagRecord move = channel->tags_end().last.value_or(TagRecord()); const auto& [name, tagged] : move.tags) {
    if (tagged.entry >= last.first && tagged.entry < prune.first) still_tagged.insert(tagged.entry);
  }
  report.versions_dropped = prune.first - last.first - still_tagged.size();
  report.bytes_written = batch.bytes_written();
  return true;
}

}  // namespace

PruneReport prune(const Path& channel, const PruneOptions& options, const Execution& execution) {
  if (options.keep == 0) fail_usage("a channel keeps at least one version");
  if (!(options.grace_seconds >= 0)) fail_usage("the grace period must not be negative");
  return operate(execution, OnDamage::ignore, [&](Operation& operation) {
    PruneReport report;
    // Deleting comes first, because the prune's own record needs room too.
    std::shared_ptr<Channel> opened = open_channel_to_write(operation, channel);
    sweep_objects(*opened, options.grace_seconds, report);
    for (unsigned lost = 1; !give_up_versions(operation, opened, options.keep, report); ++lost) {
      back_off(shown_location(channel), lost, operation.job());
      opened = open_channel_to_write(operation, channel);
    }
    opened = open_channel_to_write(operation, channel);
    sweep_objects(*opened, options.grace_seconds, report);
    const uint64_t first = opened->newest_prune().first;
    report.oldest_version = fmt::format("#{}", first);
    report.versions_kept = opened->log_end().number - first + 1;
    damage_in([&] {
      report.versions_kept = opened->kept_numbers(opened->newest_prune()).size();
      report.oldest_version = opened->entry(first).version;
    });
    return report;
  });
}

}  // namespace pt2kit
