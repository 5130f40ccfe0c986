#include "formats/channel/route.h"

#include "formats/checkpoint/safetensors.h"
#include "formats/io/buffer.h"
#include "formats/io/sha256.h"
#include "formats/packed/packed_chain.h"
#include "formats/packed/packed_file.h"
#include "formats/support/fail.h"

namespace pt2kit {
namespace {

/// Deltas are checked after they are copied into this spool, so the bytes that are applied are the bytes that were
/// checked.
std::shared_ptr<WritableBytes> make_spool(std::string name, uint64_t size) {
  constexpr uint64_t kLargestInMemory = uint64_t{32} << 20;
  return size <= kLargestInMemory ? memory_bytes(std::move(name), std::string(size, '\0'))
                                  : scratch_bytes(std::move(name), size);
}

/// Fetches objects into a spool, where each begins at its place in `starts`. A remote store is asked for all of a
/// step's delta at once, in pieces.
void fetch_objects(const Channel& channel, const std::vector<StoredObject>& objects,
                   const std::vector<uint64_t>& starts, const std::shared_ptr<WritableBytes>& spool, Job& job) {
  const Store& store = channel.store();
  const uint64_t piece_bytes =
      store.is_remote()
          ? std::clamp<uint64_t>(divide_up<uint64_t>(spool->size(), store.calls_at_once()), 512 << 10, 8 << 20)
          : uint64_t{2} << 20;
  std::vector<Bytes> opened;
  std::vector<uint64_t> first_pieces{0};
  for (const StoredObject& object : objects) {
    opened.push_back(channel.open_object(object.name, object.size));
    first_pieces.push_back(first_pieces.back() + divide_up(object.size, piece_bytes));
  }
  channel.for_each(first_pieces.back(), [&](size_t index) {
    const auto i = static_cast<size_t>(std::ranges::upper_bound(first_pieces, index) - first_pieces.begin()) - 1;
    const uint64_t at = (index - first_pieces[i]) * piece_bytes;
    const Buffer piece(std::min(piece_bytes, objects[i].size - at));
    opened[i]->read(at, piece.span());
    spool->write(starts[i] + at, piece.span());
    job.advance(piece.size());
  });
  job.for_each(objects.size(), [&](size_t i) {
    if (sha256_of(*slice(spool, starts[i], objects[i].size)) != objects[i].sha256)
      fail_damaged("{} is damaged: its bytes do not match their SHA-256", opened[i]->name());
  });
}

uint64_t distance(uint64_t a, uint64_t b) { return a > b ? a - b : b - a; }

/// The snapshot before an entry's own origin, and the newest version's snapshot. Only one that has the entry's own
/// files will do.
std::optional<Origin> other_origin(Channel& channel, const LogEntry& entry, bool is_earlier) {
  const LogEntry& near =
      is_earlier ? *origin_of(channel, entry, channel.newest_prune()).base : channel.entry(channel.log_end().number);
  if (is_earlier && near.from == 0) return std::nullopt;
  const LogEntry& base = channel.entry(is_earlier ? channel.source_of(near, near.from).snapshot_at : near.snapshot_at);
  const bool is_usable = base.snapshot && base.files_at == entry.files_at && base.number != entry.snapshot_at;
  std::optional<Route> route = is_usable ? route_between(channel, base, entry) : std::nullopt;
  return route && base.snapshot ? std::optional(Origin{&base, *base.snapshot, std::move(*route)}) : std::nullopt;
}

}  // namespace

std::optional<Route> route_between(Channel& channel, const LogEntry& start, const LogEntry& goal) {
  Route back;
  Route forth;
  for (const LogEntry *a = &start, *b = &goal; a->number != b->number;) {
    const bool is_backwards = a->number > b->number;
    const LogEntry*& later = is_backwards ? a : b;
    if (later->from == 0 || back.size() + forth.size() > kLongestChain) return std::nullopt;
    (is_backwards ? back : forth).push_back({later, is_backwards});
    later = &channel.source_of(*later, std::min(a->number, b->number));
  }
  back.insert(back.end(), forth.rbegin(), forth.rend());
  return back;
}

std::shared_ptr<PackedDelta> fetch_deltas(const Channel& channel, const Route& route, const LogEntry& goal, Job& job) {
  constexpr uint64_t kMostBytes = uint64_t{1} << 43;
  std::vector<std::vector<StoredObject>> parts(route.size());
  channel.for_each(route.size(), [&](size_t i) {
    if (const std::optional<StoredObject>& delta = route[i].entry->delta) parts[i] = channel.packed_deltas_of(*delta);
  });
  Route links;
  std::vector<StoredObject> objects;
  std::vector<uint64_t> starts{0};
  for (size_t i = 0; i < route.size(); ++i) {
    for (StoredObject& part : parts[i]) {
      links.push_back(route[i]);
      starts.push_back(starts.back() + objects.emplace_back(std::move(part)).size);
      if (starts.back() > kMostBytes)
        fail_damaged("{} is damaged: its deltas claim {} bytes", channel.name(), starts.back());
    }
  }
  const auto spool =
      make_spool(fmt::format("the change to version {} of {}", printable(goal.version), channel.name()), starts.back());
  job.expect(spool->size());
  fetch_objects(channel, objects, starts, spool, job);
  PackedChain chain(spool);
  for (size_t i = 0; i < objects.size(); ++i) {
    job.check_cancelled();
    in_context(fmt::format("the delta of version {}", printable(links[i].entry->version)), [&] {
      const TensorSet set = read_safetensors(slice(spool, starts[i], objects[i].size));
      if (!is_packed_delta(set)) fail_damaged("it is not a packed delta");
      PackedDelta delta = read_packed_delta(set, true);
      if (links[i].is_backwards) delta.reverse();
      chain.add(delta);
    });
  }
  return std::make_shared<PackedDelta>(chain.finish());
}

std::shared_ptr<PackedDelta> fetch_route(Channel& channel, const std::string& entry_id, const LogEntry& goal,
                                         Job& job) {
  const LogEntry* const present = channel.find_entry(entry_id);
  if (present == nullptr) return nullptr;
  const auto is_too_much = [&](uint64_t bytes) {
    if (bytes <= goal.snapshot_bytes) return false;
    uint64_t after_snapshot = UINT64_MAX;
    damage_in([&] { after_snapshot = goal.delta_bytes - channel.entry(goal.snapshot_at).delta_bytes; });
    return bytes - goal.snapshot_bytes > after_snapshot;
  };
  // No route is shorter than this, so a reader that is far behind reads no entries to find that out.
  if (is_too_much(distance(present->delta_bytes, goal.delta_bytes))) return nullptr;
  std::shared_ptr<PackedDelta> delta;
  damage_in([&] {
    const std::optional<Route> route = route_between(channel, *present, goal);
    if (!route) return;
    uint64_t bytes = 0;
    for (const Link& link : *route) bytes += link.entry->delta.value_or(StoredObject()).total_bytes();
    if (!is_too_much(bytes)) delta = fetch_deltas(channel, *route, goal, job);
  });
  return delta;
}

Snapshot Origin::files_of(const Channel& channel, const LogEntry& version) const {
  Snapshot snapshot = Snapshot::read(channel, manifest);
  if (version.files && version.files_at != base->files_at) snapshot.overlay(Snapshot::read(channel, *version.files));
  return snapshot;
}

Origin origin_of(Channel& channel, const LogEntry& entry, const PruneRecord& prune) {
  Route route;
  for (const LogEntry* at = &entry;; at = &channel.source_of(*at, at->number - std::min(at->depth, at->number - 1))) {
    if (const std::optional<StoredObject> manifest = prune.snapshot_of(*at))
      return {at, *manifest, {route.rbegin(), route.rend()}};
    if (route.size() > kLongestChain)
      fail_damaged("{} is damaged: version {} lies more than {} deltas after its snapshot", channel.name(),
                   printable(entry.version), kLongestChain);
    route.push_back({at});
  }
}

void with_sound_origin(Channel& channel, const LogEntry& entry, const std::function<void(const Origin&)>& attempt) {
  const std::optional<std::string> damage =
      damage_in([&] { attempt(origin_of(channel, entry, entry.snapshot ? PruneRecord() : channel.newest_prune())); });
  if (!damage) return;
  for (const bool is_earlier : {true, false}) {
    std::optional<Origin> other;
    const auto try_other = [&] {
      other = other_origin(channel, entry, is_earlier);
      if (other) attempt(*other);
    };
    if (!damage_in(try_other) && other) return;
  }
  fail_damaged("{}", *damage);
}

Snapshot files_of_version(Channel& channel, const LogEntry& entry) {
  Snapshot files;
  const auto take = [&](const Origin& origin) { files = origin.files_of(channel, entry); };
  const std::optional<std::string> damage = damage_in([&] { with_sound_origin(channel, entry, take); });
  if (!damage) return files;
  const LogEntry& base = entry.snapshot ? entry : channel.entry(entry.snapshot_at);
  if (!base.snapshot) fail_damaged("{}", *damage);
  return Origin{&base, *base.snapshot, {}}.files_of(channel, entry);
}

}  // namespace pt2kit
