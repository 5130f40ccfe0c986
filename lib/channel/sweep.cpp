#include "lib/channel/sweep.h"

#include <set>
#include "formats/channel/channel_writer.h"
#include "formats/support/fail.h"

namespace pt2kit {
namespace {

using Slot = std::pair<Batch::Kind, uint64_t>;

/// Whether a reader that knows of `prune` never asks for the object.
bool is_given_up(const std::string& object, Slot slot, const PruneRecord& prune) {
  if (slot.first == Batch::Kind::prune) return slot.second < prune.number;
  return slot.second < prune.first || (slot.second == prune.first && object.ends_with(".safetensors"));
}

class Sweep {
 public:
  Sweep(Channel& channel, Time deadline) : channel_(channel), deadline_(deadline), settled_(channel.newest_prune()) {
    while (settled_.number > 0 && settled_.time > deadline) settled_ = channel.prune(settled_.number - 1);
  }

  void run(PruneReport& report) {
    const std::vector<Store::Item> items = list();
    std::map<Slot, std::set<std::string>> batches;
    for (const Store::Item& item : items) {
      if (const auto slot = Batch::slot_of(item.name)) batches[*slot].insert(StoredObject::batch_of(item.name));
    }
    std::vector<std::string> doomed;
    for (const Store::Item& item : items) {
      const auto slot = Batch::slot_of(item.name);
      if (!slot) continue;
      // An entry always has objects, so if its slot has only one batch, that batch is the entry's.
      const bool may_be_stray = slot->first == Batch::Kind::prune || batches.at(*slot).size() > 1;
      if (is_given_up(item.name, *slot, settled_) || (may_be_stray && is_stray(item.name, *slot))) {
        doomed.push_back(channel_.key_of(key_below(kObjectsFolder, item.name)));
        report.bytes_deleted += item.size;
      } else if (is_given_up(item.name, *slot, channel_.newest_prune())) {
        report.bytes_waiting += item.size;
      }
    }
    channel_.transfers().for_each(doomed.size(), [&](size_t i) { channel_.store().remove(doomed[i]); });
    report.objects_deleted = doomed.size();
  }

 private:
  std::vector<Store::Item> list() const {
    auto items = channel_.store().list(channel_.key_of(kObjectsFolder));
    if (!items) fail_io("cannot delete from {}: listing its objects is not allowed", channel_.name());
    return std::move(*items);
  }

  /// Whether another batch took the object's slot long enough ago. An object whose slot is free may belong to a writer
  /// that is still at work.
  bool is_stray(const std::string& object, Slot slot) {
    const auto [kind, number] = slot;
    if (number > (kind == Batch::Kind::prune ? channel_.newest_prune().number : channel_.version({}).number))
      return false;
    const auto lost_to = [&](const std::optional<StoredObject>& winner, Time time) {
      return time <= deadline_ && (!winner || StoredObject::batch_of(winner->name) != StoredObject::batch_of(object));
    };
    if (kind == Batch::Kind::prune) {
      const PruneRecord prune = channel_.prune(number);
      return lost_to(prune.snapshot, prune.time);
    }
    const LogEntry entry = channel_.entry(number);
    return lost_to(entry.delta ? entry.delta : entry.snapshot, entry.time);
  }

  Channel& channel_;
  Time deadline_;
  PruneRecord settled_;  // The newest prune that every reader has had the grace period to learn of.
};

}  // namespace

void sweep_objects(Channel& channel, double grace_seconds, PruneReport& report) {
  constexpr Time kDay = 24L * 3600 * 1000;
  const auto grace = static_cast<Time>(std::min(grace_seconds, 1e12) * 1000);
  // With no grace, another machine's clock does not matter.
  Sweep(channel, grace == 0 ? INT64_MAX : time_now() - grace).run(report);
  // A writer may well be at work for longer than a short grace period.
  channel.store().discard_unfinished(channel.key_of(kObjectsFolder), time_now() - std::max(grace, kDay));
}

}  // namespace pt2kit
