#include "lib/channel/weight_copy.h"

#include <algorithm>

#include "formats/support/fail.h"
#include "formats/support/machine.h"
#include "gpu/memory_bytes.h"
#include "lib/edit/channel_edits.h"
#include "lib/edit/storage_plan.h"
#include "lib/open/location.h"

namespace pt2kit {
namespace {

constexpr uint64_t kCopyAlignment = 64;

/// Produces what a plan changes, or with `is_whole` all of it, into the memory of the copy's storages.
void write_into_copy(const Target& copy, const std::map<size_t, StoragePlan>& contents, bool is_whole, const Job& job) {
  struct Task {
    const StoragePlan* content;
    StoragePlan::Tile tile;
    std::byte* address;
  };
  std::vector<Task> tasks;
  for (const auto& [index, content] : contents) {
    auto* const memory = const_cast<std::byte*>(copy.storages[index].bytes->memory());
    for (const StoragePlan::Tile& tile :
         is_whole ? content.tiles(tile_bytes_for(job)) : content.changed_tiles(tile_bytes_for(job)))
      tasks.push_back({&content, tile, memory + tile.offset});
  }
  job.for_each(tasks.size(), [&](size_t i) {
    tasks[i].content->produce(tasks[i].tile, tasks[i].address, is_whole ? nullptr : tasks[i].address);
  });
}

}  // namespace

void read_opaque_weights(Target& target) {
  for (Model& model : target.models) {
    for (Weight& weight : model.weights) {
      for (Bytes& raw : weight.raw) raw = memory_bytes(raw->name(), raw->read_string(0, raw->size()));
    }
  }
}

WeightCopy::WeightCopy(const Target& version, Job& job) : target_(version) {
  uint64_t total = 0;
  for (const Storage& storage : version.storages) total += round_up(storage.bytes->size(), kCopyAlignment);
  if (total > available_memory_bytes())
    fail_out_of_memory("a copy of {} needs {} bytes, and {} are free", version.name, total, available_memory_bytes());
  const std::shared_ptr<MemorySpace> host = make_host_space();
  const Allocation memory = host->allocate(total);

  std::map<size_t, StoragePlan> contents;
  for (uint64_t start = 0; Storage& storage : target_.storages) {
    const uint64_t size = storage.bytes->size();
    contents.try_emplace(contents.size(), storage.bytes);
    storage = {bytes_in_memory("the publisher's copy", host->reader(), {memory, memory.get() + start}, size)};
    start += round_up(size, kCopyAlignment);
  }
  write_into_copy(target_, contents, true, job);
  read_opaque_weights(target_);
}

void WeightCopy::advance(const std::shared_ptr<const PackedDelta>& delta, const Job& job) {
  std::map<size_t, StoragePlan> contents;
  for (auto& [index, edits] : edits_along(delta, target_))
    contents.try_emplace(index, target_.storages[index].bytes, std::move(edits));
  write_into_copy(target_, contents, false, job);
}

void WeightCopy::record(const Channel& channel, const LogEntry& entry) {
  target_.name = channel.name() + "@" + printable(entry.version);
  target_.provenance = {};
  record_entry(channel, entry, target_.provenance);
}

void WeightCopy::take_configs(const Target& version, const LogEntry& entry) {
  for (size_t i = 0; i < std::min(version.models.size(), target_.models.size()); ++i)
    target_.models[i].clues = version.models[i].clues;
  files_at_ = entry.files_at;
}

void WeightCopy::lend_values_to(Target& version) const {
  const auto same_size = [](const Storage& a, const Storage& b) { return a.bytes->size() == b.bytes->size(); };
  if (!std::ranges::equal(version.storages, target_.storages, same_size))
    fail_damaged("{} does not hold the same tensors as the versions before it", version.name);
  for (size_t index = 0; index < version.storages.size(); ++index) {
    version.storages[index].bytes = target_.storages[index].bytes;
    version.storages[index].is_patched = true;
  }
}

}  // namespace pt2kit
