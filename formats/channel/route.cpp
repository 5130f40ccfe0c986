#include "formats/channel/route.h"

#include "formats/checkpoint/safetensors.h"
#include "formats/io/buffer.h"
#include "formats/io/sha256.h"
#include "formats/packed/packed_chain.h"
#include "formats/packed/packed_file.h"
#include "formats/store/remote_store.h"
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

void fetch_object(const Channel& channel, const StoredObject& object, const std::shared_ptr<WritableBytes>& spool,
                  uint64_t start, Job& job) {
  constexpr uint64_t kPieceBytes = uint64_t{2} << 20;
  Bytes bytes = channel.open_object(object.name, object.size);
  if (bytes->size() > 8 * kPieceBytes) bytes = channel.transfers().cached(bytes, RemoteStore::kPageBytes);
  for (uint64_t at = 0; at < object.size; at += kPieceBytes) {
    const Buffer piece(std::min(kPieceBytes, object.size - at));
    bytes->read(at, piece.span());
    spool->write(start + at, piece.span());
    job.advance(piece.size());
  }
  if (sha256_of(*slice(spool, start, object.size)) != object.sha256)
    fail_damaged("{} is damaged: its bytes do not match their SHA-256", bytes->name());
}

}  // namespace

std::shared_ptr<PackedDelta> fetch_deltas(const Channel& channel, std::span<const LogEntry> entries, Job& job) {
  constexpr uint64_t kMostBytes = uint64_t{1} << 43;
  std::vector<StoredObject> objects;
  std::vector<uint64_t> starts{0};
  for (const LogEntry& entry : entries.subspan(1)) {
    objects.push_back(entry.delta.value_or(StoredObject()));
    starts.push_back(starts.back() + objects.back().size);
    if (starts.back() > kMostBytes)
      fail_damaged("{} is damaged: its deltas claim {} bytes", channel.name(), starts.back());
  }
  const auto spool =
      make_spool(fmt::format("the change from version {} to {} of {}", printable(entries.front().version),
                             printable(entries.back().version), channel.name()),
                 starts.back());
  job.expect(spool->size());
  channel.transfers().for_each(objects.size(),
                               [&](size_t i) { fetch_object(channel, objects[i], spool, starts[i], job); });
  PackedChain chain(spool);
  for (size_t i = 0; i < objects.size(); ++i) {
    job.check_cancelled();
    in_context(fmt::format("the delta of version {}", printable(entries[i + 1].version)), [&] {
      const TensorSet set = read_safetensors(slice(spool, starts[i], objects[i].size));
      if (!is_packed_delta(set)) fail_damaged("it is not a packed delta");
      chain.add(read_packed_delta(set));
    });
  }
  return std::make_shared<PackedDelta>(chain.finish());
}

std::vector<LogEntry> entries_from_base(Channel& channel, const LogEntry& entry) {
  const uint64_t base = channel.base_of(entry);
  if (entry.number - base > kLongestChain)
    fail_damaged("{} is damaged: version {} lies more than {} deltas after its snapshot", channel.name(),
                 printable(entry.version), kLongestChain);
  return channel.entries(base, entry.number);
}

std::shared_ptr<PackedDelta> fetch_route(Channel& channel, const std::string& entry_id, const LogEntry& goal,
                                         Job& job) {
  const std::optional<uint64_t> start = channel.number_in(entry_id);
  if (!start) return nullptr;
  // A cache or a mirror may lag behind the replica, and only a publisher may decide to go back.
  if (const LogEntry newest = channel.version({}); *start > newest.number)
    fail_conflict(
        "{} ends at entry {}, and these weights are at its entry {}; it is a stale copy, or has lost versions",
        channel.name(), newest.number, *start);
  const auto [low, high] = std::minmax(*start, goal.number);
  if (high - low > kLongestChain || low < channel.newest_prune().first) return nullptr;
  const LogEntry present = channel.entry(*start);
  if (channel.entry_id_of(present) != entry_id) return nullptr;
  const bool is_forwards = present.number < goal.number;
  const uint64_t by_deltas =
      is_forwards ? goal.delta_bytes - present.delta_bytes : present.delta_bytes - goal.delta_bytes;
  if (by_deltas > goal.snapshot_bytes &&
      by_deltas > goal.snapshot_bytes + goal.delta_bytes - channel.entry(channel.base_of(goal)).delta_bytes)
    return nullptr;
  std::shared_ptr<PackedDelta> delta = fetch_deltas(channel, channel.entries(low, high), job);
  if (!is_forwards) delta->reverse();
  return delta;
}

}  // namespace pt2kit
