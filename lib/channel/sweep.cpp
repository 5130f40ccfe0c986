#include "lib/channel/sweep.h"

#include <set>
#include "formats/channel/channel_writer.h"
#include "formats/channel/snapshot.h"
#include "formats/support/fail.h"

namespace pt2kit {
namespace {

constexpr const char* kUntilGivenUp =
    ". Nothing is deleted until the versions that need it are given up, and no tag names them";

/// The name of a delta or a manifest, for that object and for the manifest's files.
std::string group_of(const std::string& object) { return object.substr(0, object.find('.', object.find('.') + 1)); }

/// The objects that a reader may ask for, if it knows of one prune and of some tags.
class NeededObjects {
 public:
  NeededObjects(Channel& channel, PruneRecord prune) : channel_(channel), prune_(std::move(prune)) {
    for (const uint64_t number : channel.kept_numbers(prune_)) add_version(number);
  }

  void add_version(uint64_t number) {
    const LogEntry* entry = &channel_.entry(number);
    add(entry->files);
    // A rank finds its last part in this list.
    if (const std::optional<StoredObject>& delta = entry->delta; delta && delta->part_bytes > 0) add(delta);
    if (number > prune_.first) add_delta(entry->delta);  // A follower takes this delta even beside a snapshot.
    for (; walked_.insert(entry->number).second; entry = &channel_.source_of(*entry, entry->snapshot_at)) {
      if (const std::optional<StoredObject> manifest = prune_.snapshot_of(*entry)) return add_snapshot(*manifest);
      add_delta(entry->delta);
    }
  }

  bool has(const std::string& object) const { return groups_.contains(group_of(object)); }

 private:
  void add(const std::optional<StoredObject>& object) {
    if (object) groups_.insert(group_of(object->name));
  }

  /// Adds an object, and returns true if it lists parts that have yet to be added.
  bool add_list(const StoredObject& object) {
    add(object);
    return object.part_bytes > 0 && lists_.insert(object.name).second;
  }

  void add_delta(const std::optional<StoredObject>& delta) {
    if (!delta || !add_list(*delta)) return;
    for (const StoredObject& part : channel_.packed_deltas_of(*delta)) add(part);
  }

  void add_snapshot(const StoredObject& manifest) {
    if (!add_list(manifest)) return;
    const Snapshot snapshot = Snapshot::read(channel_, manifest);
    for (const Snapshot::Member& part : snapshot.parts()) groups_.insert(group_of(part.object));
  }

  Channel& channel_;
  PruneRecord prune_;
  std::set<uint64_t> walked_;
  std::set<std::string> groups_;
  std::set<std::string> lists_;
};

std::vector<Store::Item> list_objects(const Channel& channel) {
  auto items = channel.store().list(channel.key_of(kObjectsFolder));
  if (!items) fail_io("cannot delete from {}: listing its objects is not allowed", channel.name());
  std::erase_if(*items, [](const Store::Item& item) { return !Batch::slot_of(item.name); });
  return std::move(*items);
}

/// The newest prune that every reader has had the grace period to learn of.
PruneRecord settled_prune(Channel& channel, Time deadline) {
  PruneRecord prune = channel.prunes_end().sound().value_or(PruneRecord());
  for (uint64_t number = prune.number; number > 0 && prune.time > deadline;) {
    if (--number == 0) return {};
    damage_in([&] { prune = channel.read<PruneRecord>(number); });
  }
  return prune;
}

/// The entries that a tag has named at some time since the deadline.
std::set<uint64_t> recently_tagged(Channel& channel, Time deadline) {
  std::set<uint64_t> numbers;
  TagRecord move = channel.tags_end().sound().value_or(TagRecord());
  for (uint64_t number = move.number; number > 1 && move.time > deadline;) {
    damage_in([&] { move = channel.read<TagRecord>(--number); });
    for (const auto& [name, tagged] : move.tags) numbers.insert(tagged.entry);
  }
  return numbers;
}

/// Looks up the ends of the logs afresh, the entries' last, so that it is past all that a prune or a tag names. A
/// record that is lost or denied must not pass for an end, so a listing vouches for each.
void find_ends(Channel& channel) {
  const uint64_t prunes = channel.last_listed(PruneRecord::kFolder);
  const uint64_t moves = channel.last_listed(TagRecord::kFolder);
  const uint64_t entries = channel.last_listed(LogEntry::kFolder);
  channel.forget_ends();
  if (channel.prunes_end().number < prunes || channel.tags_end().number < moves || channel.log_end().number < entries)
    fail_damaged("{} lists records that cannot be read{}", channel.name(), channel.store().doubt());
}

// The objects are listed first. An object whose slot is free may belong to a writer that is still at work, and one
// whose slot was taken lately may belong to a writer that has yet to learn that it lost.
std::vector<std::string> find_garbage(Channel& channel, Time deadline, PruneReport& report) {
  const std::vector<Store::Item> items = list_objects(channel);
  find_ends(channel);
  const PruneRecord settled = settled_prune(channel, deadline);
  const NeededObjects now(channel, channel.newest_prune());
  NeededObjects recently(channel, settled);
  for (const uint64_t number : recently_tagged(channel, deadline)) recently.add_version(number);

  std::vector<std::string> garbage;
  for (const Store::Item& item : items) {
    const auto [kind, number] = Batch::slot_of(item.name).value_or(std::pair(Batch::Kind::entry, UINT64_MAX));
    const bool is_of_prune = kind == Batch::Kind::prune;
    if (now.has(item.name) || number > (is_of_prune ? channel.newest_prune().number : channel.log_end().number))
      continue;
    const bool is_settled =
        is_of_prune ? number <= settled.number : number < settled.first || channel.entry(number).time <= deadline;
    if (is_settled && !recently.has(item.name)) {
      garbage.push_back(channel.key_of(key_below(kObjectsFolder, item.name)));
      report.bytes_deleted += item.size;
    } else {
      report.bytes_waiting += item.size;
    }
  }
  return garbage;
}

}  // namespace

uint64_t bytes_needed_after(Channel& channel, const PruneRecord& prune) {
  const NeededObjects needed(channel, prune);
  uint64_t bytes = 0;
  for (const Store::Item& item : list_objects(channel)) bytes += needed.has(item.name) ? item.size : 0;
  return bytes;
}

void sweep_objects(Channel& channel, double grace_seconds, PruneReport& report) {
  constexpr Time kDay = 24L * 3600 * 1000;
  const auto grace = static_cast<Time>(std::min(grace_seconds, 1e12) * 1000);
  // With no grace, another machine's clock does not matter.
  const Time deadline = grace == 0 ? INT64_MAX : time_now() - grace;
  report.bytes_waiting = 0;
  const auto warn = [&](const std::string& warning) {
    if (std::ranges::count(report.warnings, warning) == 0) report.warnings.push_back(warning);
  };
  // A second sweep may find that the prune has given the damaged versions up.
  std::erase_if(report.warnings, [](const std::string& warning) { return warning.ends_with(kUntilGivenUp); });
  std::vector<std::string> garbage;
  if (const auto damage = damage_in([&] { garbage = find_garbage(channel, deadline, report); }))
    warn(*damage + kUntilGivenUp);
  std::atomic<bool> is_freed = true;
  channel.for_each(garbage.size(), [&](size_t i) {
    if (!channel.store().remove(garbage[i])) is_freed = false;
  });
  if (!is_freed)
    warn("the bucket keeps old versions of its objects, so no space is freed until a lifecycle rule expires them");
  report.objects_deleted += garbage.size();
  // A writer may well be at work for longer than a short grace period.
  channel.store().discard_unfinished(channel.key_of(kObjectsFolder), time_now() - std::max(grace, kDay));
}

}  // namespace pt2kit
