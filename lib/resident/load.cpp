#include <deque>
#include <utility>

#include "formats/pt2/open_source.h"
#include "lib/open/archive_access.h"
#include "lib/plan/fill.h"
#include "lib/plan/placement.h"
#include "lib/plan/sharding.h"
#include "lib/plan/storage_plan.h"
#include "lib/resident/resident_state.h"

namespace pt2kit {
namespace {

/// A whole storage, of which the window can be read.
class LiveBytes final : public ByteSource {
 public:
  LiveBytes(std::string name, uint64_t size, ResidentStorage storage)
      : ByteSource(std::move(name), size), storage_(std::move(storage)) {}

 private:
  void read_within(uint64_t offset, ByteSpan out) const override {
    if (offset < storage_.begin_byte || offset + out.size() > storage_.begin_byte + storage_.size)
      refuse("{}: this rank does not hold those rows", name());
    storage_.space->read(storage_.memory.get() + (offset - storage_.begin_byte), out);
  }

  ResidentStorage storage_;
};

Range widened(Range range, int64_t multiple, int64_t limit) {
  const int64_t first = range.first / multiple * multiple;
  return range.count == 0 ? range : Range{first, std::min(round_up(range.end(), multiple), limit) - first};
}

void narrow_to_rows(ResidentStorage& storage, const Home& home, Range rows) {
  const int64_t row_length = row_length_of(home.layout.shape);
  const int64_t count = home.layout.count();
  storage.held =
      widened(intersect({rows.first * row_length, rows.count * row_length}, {0, count}), kChunkElements, count);
  const auto width = static_cast<int64_t>(size_of(home.dtype));
  storage.held_bytes = {(home.layout.offset + storage.held->first) * width, storage.held->count * width};
  storage.begin_byte = static_cast<uint64_t>(storage.held_bytes.first);
  storage.size = static_cast<uint64_t>(storage.held_bytes.count);
}

LoadOptions on_current_gpu(LoadOptions options) {
  options.device = with_current_gpu(options.device);
  for (auto& [key, device] : options.place) device = with_current_gpu(device);
  return options;
}

}  // namespace

ResidentState::ResidentState(const Path& path, const LoadOptions& given, const Execution& execution,
                             const SpaceOpener& open)
    : load_options(on_current_gpu(given)), job_({execution.threads, {}, nullptr}) {
  const LoadOptions& options = load_options;
  Job job(execution);
  CrcAudit audit;
  const bool is_sharded = asks_for_shard(options.shard);
  CrcAudit* watcher = options.verify && !is_sharded ? &audit : nullptr;
  if (is_sharded) report.notes.emplace_back(kPartialReadNote);
  archive = read_archive(open_to_read(path, watcher, job), {watcher});
  models = archive.select_models(options.model);
  check_place_keys(archive, models, options);
  // A GPU that was asked for must be there, even if nothing ends up on it.
  if (!options.device.empty()) {
    const Device device = parse_target_device(options.device);
    spaces[device.text()] = open(device, job.threads());
  }
  const ChangeSet changes = plan_fill(archive, models, options, watcher, report);
  lay_out(options, open);
  fill(changes, options.verify, job);
  audit.finish(job);
  changes.conclude(archive, models, {options.saturate, false}, report);
  report.unchanged.clear();

  // From here on the description refers to memory, and the files are let go.
  for (size_t index = 0; index < archive.storages.size(); ++index) {
    const uint64_t size = archive.storages[index].bytes->size();
    const auto live = storages.find(index);
    archive.storages[index] = {
        Storage::kNoEntry, 0,
        live == storages.end() ? zero_bytes(size) : std::make_shared<LiveBytes>(archive.name(), size, live->second)};
  }
  Container closed;
  closed.name = archive.name();
  archive.container = std::move(closed);
}

void ResidentState::lay_out(const LoadOptions& options, const SpaceOpener& open) {
  Faults faults;
  for (const size_t model : models)
    place_weights(archive.models[model], Placement(archive.models[model], options), faults);
  const TensorSet named = tensors_of(archive, options.model);
  const std::set<std::string> tables =
      options.shard.count != 0 ? choose_tables(options.shard, named, &archive) : std::set<std::string>();
  std::map<size_t, std::string> device_of;
  std::map<size_t, const Home*> first_home;
  const std::vector<Target> all = targets_of(archive, models);
  for (size_t i = 0; i < all.size(); ++i) {
    Weight& weight = weight_at(archive, all[i]);
    const std::string& name = named.tensors[i].name;
    if (weight.homes.empty()) {
      report.warnings.push_back(fmt::format("{} is not loaded: it is {}", name, weight.meta.opaque));
      continue;
    }
    weight.homes.resize(1);
    const Home& home = weight.homes[0];
    std::shared_ptr<MemorySpace>& space = spaces[weight.meta.device.text()];
    if (!space) space = open(weight.meta.device, job_.threads());
    const auto [entry, is_new] = storages.emplace(
        home.storage, ResidentStorage{space, nullptr, 0, archive.storages[home.storage].bytes->size()});
    device_of.emplace(home.storage, weight.meta.device.text());
    ResidentTensor tensor{
        name,    weight.meta.dtype_name(), weight.meta.device.text(), home.layout.shape, home.layout.strides,
        nullptr, tables.contains(name)};
    const bool is_tie = first_home.emplace(home.storage, &home).first->second->layout.same_view(home.layout);
    if ((tensor.sharded || entry->second.held) && !(home.layout.is_row_major() && is_tie)) {
      faults.add("{}: only a row-major table with a storage of its own can be sharded", name);
    } else if (tensor.sharded) {
      const Range rows = shard_rows(options.shard, home.layout.shape[0]);
      tensor.first_row = rows.first;
      tensor.total_rows = std::exchange(tensor.shape[0], rows.count);
      narrow_to_rows(entry->second, home, rows);
    }
    tensor_index.emplace(name, tensors.size());
    tensors.push_back(std::move(tensor));
    targets.push_back(all[i]);
  }
  faults.refuse_if_any(fmt::format("cannot load {}", archive.name()));
  allocate(device_of);
}

// One block for each device: few large allocations are fast, and do not fragment.
void ResidentState::allocate(const std::map<size_t, std::string>& device_of) {
  std::map<size_t, uint64_t> offsets;
  for (const auto& [index, storage] : storages) {
    uint64_t& total = bytes_by_device[device_of.at(index)];
    offsets[index] = round_up(total, kAllocationAlignment);
    total = checked_add(offsets[index], storage.size);
  }
  for (const auto& [device, total] : bytes_by_device) {
    if (const uint64_t free = spaces.at(device)->free_bytes(); total > free) {
      fail_out_of_memory(
          "{} does not fit on {}: its weights need {} bytes there, and {} are free; --place and --shard spread them",
          archive.name(), device, total, free);
    }
  }
  std::map<std::string, Allocation> blocks;
  for (const auto& [device, total] : bytes_by_device) blocks[device] = spaces.at(device)->allocate(total);
  for (auto& [index, storage] : storages) {
    const Allocation& block = blocks.at(device_of.at(index));
    storage.memory = Allocation(block, block.get() + offsets.at(index));
  }
  for (size_t i = 0; i < tensors.size(); ++i) {
    const Home& home = weight_at(archive, targets[i]).homes[0];
    const ResidentStorage& storage = storages.at(home.storage);
    const uint64_t start =
        bytes_of(home.layout.offset + tensors[i].first_row * row_length_of(home.layout.shape), home.dtype);
    tensors[i].data = std::shared_ptr<void>(
        storage.memory, storage.memory.get() + (element_count(tensors[i].shape) == 0 ? 0 : start - storage.begin_byte));
  }
}

void ResidentState::fill(const ChangeSet& changes, bool verify, Job& job) {
  struct Task {
    const ResidentStorage* storage;
    const StoragePlan* plan;
    StoragePlan::Tile tile;
  };
  auto edits = changes.edits_by_storage(archive);
  std::deque<StoragePlan> plans;
  std::vector<Task> tasks;
  for (const auto& [index, storage] : storages) {
    const StoragePlan& plan = plans.emplace_back(archive.storages[index].bytes, std::move(edits[index]));
    for (const StoragePlan::Tile& tile : storage.tiles_of(plan, Lane::kLargestTile)) {
      tasks.push_back({&storage, &plan, tile});
      job.expect(tile.size);
    }
  }
  PendingWrites pending(spaces);
  job.for_each(tasks.size(), [&](size_t index) {
    const Task& task = tasks[index];
    std::byte* to = task.storage->memory.get() + (task.tile.offset - task.storage->begin_byte);
    const auto write = verify ? &Lane::write_verified : &Lane::write;
    std::invoke(write, task.storage->space->lane(), to, task.tile.size,
                [&](std::byte* out) { task.plan->produce(task.tile, out); });
    job.advance(task.tile.size);
  });
  pending.finish();
}

}  // namespace pt2kit
