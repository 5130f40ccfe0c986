#include "lib/channel/parts/rank_part.h"

#include "lib/channel/snapshot_writer.h"

namespace pt2kit {
namespace {

std::shared_ptr<Channel> channel_for(Operation& operation, const RankPart& part) {
  const StoreAddress address = find_address(part.location, operation.transfers());
  if (std::shared_ptr<Channel> channel = find_channel_to_write(address, operation.transfers())) return channel;
  if (part.base || part.earlier)
    fail_not_found("the channel that this part is for is no longer at {}; is its disk mounted?", address.name());
  if (!part.is_dry_run) return make_channel(address, operation.transfers());
  check_channel_can_begin(address);
  return nullptr;
}

}  // namespace

void PartTrace::record(uint64_t slot, const PartDescription& part, std::optional<LogEntry> base) {
  const std::lock_guard lock(mutex_);
  channel_id_ = part.channel;
  slot_ = slot;
  if (part.delta && part.values_changed == 0) unchanged_base_ = std::move(base);
  if (part.delta) objects_.insert(part.delta->name);
  if (part.snapshot) objects_.insert(part.snapshot->object);
}

bool PartTrace::is_in(const Channel& channel, const LogEntry& entry) const {
  const auto is_own = [&](const std::string& object) { return objects_.contains(object); };
  if (entry.delta) return std::ranges::any_of(channel.packed_deltas_of(*entry.delta), is_own, &StoredObject::name);
  if (!entry.snapshot || entry.snapshot->part_bytes == 0) return false;
  const Snapshot snapshot = Snapshot::read(channel, *entry.snapshot);
  return std::ranges::any_of(snapshot.parts(), is_own, &Snapshot::Member::object);
}

// A part's entry comes after its slot only if other publishers committed while the ranks were writing.
std::optional<LogEntry> PartTrace::find_entry(Channel& channel) const {
  constexpr uint64_t kMostSearched = 32;
  const std::lock_guard lock(mutex_);
  if (slot_ == 0 || channel.id() != channel_id_) return std::nullopt;
  for (uint64_t number = slot_; number <= std::min(channel.log_end().number, slot_ + kMostSearched); ++number) {
    bool is_found = false;
    damage_in([&] { is_found = is_in(channel, channel.entry(number)); });
    if (is_found) return channel.entry(number);
  }
  return unchanged_base_;
}

std::string write_rank_part(Operation& operation, const RankPart& part) {
  if (!part.peaks.empty()) fail_usage("this part has only peaks; prepare it again with the largest of all ranks");
  const std::shared_ptr<Channel> channel = channel_for(operation, part);
  const std::optional<LogEntry> base = part.earlier ? part.earlier->find_entry(*channel) : part.base;
  if (part.earlier && !base)
    fail_conflict("this part changes a version that {} does not have, so it must be prepared again", channel->name());
  PartDescription description = part.description;
  if (channel) description.channel = channel->id();
  if (base) std::tie(description.base, description.base_hash) = std::tie(base->number, base->hash);

  const uint64_t slot = channel ? channel->log_end().number + 1 : 1;
  Batch batch(part.is_dry_run ? nullptr : channel.get(), Batch::Kind::entry, slot);
  if (part.delta) description.delta = batch.store(batch.object_name("safetensors"), part.delta);
  if (part.snapshot) {
    const SnapshotFile file = copied_file({}, part.snapshot, operation.job());
    description.snapshot = write_member(batch.object_name("slices"), file, batch, operation.job());
  }
  batch.hand_over();
  if (!part.is_dry_run) part.trace->record(slot, description, base);
  return description.text();
}

}  // namespace pt2kit
