#include "formats/channel/route.h"
#include "lib/channel/snapshot_writer.h"
#include "lib/channel/sweep.h"
#include "lib/open/location.h"

namespace pt2kit {
namespace {

std::shared_ptr<Channel> open_to_prune(Operation& operation, const Path& location) {
  const ChannelName named = open_channel(operation, location);
  if (named.version)
    fail_usage("prune keeps the newest versions, so name the channel {} without one", named.channel->name());
  named.channel->store().check_writable();
  return named.channel;
}

/// Returns false if another prune came first.
bool give_up_versions(Operation& operation, const std::shared_ptr<Channel>& channel, uint64_t keep,
                      PruneReport& report) {
  const PruneRecord last = channel->newest_prune();
  const uint64_t newest = channel->version({}).number;
  if (newest < last.first || newest - last.first < keep) return true;
  const LogEntry first = channel->entry(newest - keep + 1);
  PruneRecord prune{.number = last.number + 1, .first = first.number, .first_hash = first.hash};
  Batch batch(*channel, Batch::Kind::prune, prune.number);
  if (!first.snapshot)
    prune.snapshot = write_new_snapshot(operation, channel, entries_from_base(*channel, first), batch).manifest;
  // The snapshot is about to be the only way to its version.
  if (first.snapshot) Snapshot::read(*channel, *first.snapshot).check(*channel, operation.job());
  prune.time = time_now();
  if (!batch.commit(prune)) return false;
  report.versions_dropped = prune.first - last.first;
  report.bytes_written = batch.bytes_written();
  return true;
}

}  // namespace

PruneReport prune(const Path& channel, const PruneOptions& options, const Execution& execution) {
  if (options.keep == 0) fail_usage("a channel keeps at least one version");
  if (!(options.grace_seconds >= 0)) fail_usage("the grace period must not be negative");
  return operate(execution, OnDamage::ignore, [&](Operation& operation) {
    PruneReport report;
    for (unsigned lost = 1; !give_up_versions(operation, open_to_prune(operation, channel), options.keep, report);
         ++lost)
      back_off(shown_location(channel), lost, operation.job());
    const std::shared_ptr<Channel> pruned = open_to_prune(operation, channel);
    const uint64_t first = pruned->newest_prune().first;
    report.oldest_version = pruned->entry(first).version;
    report.versions_kept = pruned->version({}).number - first + 1;
    sweep_objects(*pruned, options.grace_seconds, report);
    return report;
  });
}

}  // namespace pt2kit
