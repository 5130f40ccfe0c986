#include "lib/resident/lay_out.h"

#include "lib/plan/placement.h"
#include "lib/plan/sharding.h"

namespace pt2kit {
namespace {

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

/// Lists the tensors that have values, each with one home, and the storages behind them.
void list_tensors(Plan& plan, const TensorSet& named, LiveWeights& live) {
  Target& target = plan.reshape();
  const std::vector<WeightId> all = target.tensor_ids(plan.models);
  for (size_t i = 0; i < all.size(); ++i) {
    Weight& weight = target.at(all[i]);
    const std::string& name = named.tensors[i].name;
    if (weight.homes.empty()) {
      plan.report.warnings.push_back(fmt::format("{} is not loaded: it is {}", name, weight.meta.opaque));
      continue;
    }
    weight.homes.resize(1);
    const Home& home = weight.homes[0];
    const std::string device = weight.meta.device.text();
    live.storages.emplace(home.storage,
                          ResidentStorage{.device = device, .size = target.storages[home.storage].bytes->size()});
    live.tensor_index.emplace(name, live.tensors.size());
    live.tensors.push_back({.name = name,
                            .dtype = weight.meta.dtype_name(),
                            .device = device,
                            .shape = home.layout.shape,
                            .strides = home.layout.strides});
    live.ids.push_back(all[i]);
  }
}

void keep_own_rows(const Target& target, const std::set<std::string>& tables, LiveWeights& live, Faults& faults) {
  std::map<size_t, const Layout*> table_in;  // By storage.
  for (size_t i = 0; i < live.tensors.size(); ++i) {
    const Home& home = target.at(live.ids[i]).homes[0];
    if (tables.contains(live.tensors[i].name)) table_in.emplace(home.storage, &home.layout);
  }
  for (size_t i = 0; i < live.tensors.size(); ++i) {
    ResidentTensor& tensor = live.tensors[i];
    const Home& home = target.at(live.ids[i]).homes[0];
    if (!table_in.contains(home.storage)) continue;
    if (!home.layout.is_row_major() || !home.layout.same_view(*table_in.at(home.storage))) {
      faults.add("{}: only a row-major table with a storage of its own can be sharded", tensor.name);
      continue;
    }
    const Range rows = shard_rows(live.options.shard, home.layout.shape[0]);
    tensor.sharded = true;
    tensor.first_row = rows.first;
    tensor.total_rows = std::exchange(tensor.shape[0], rows.count);
    narrow_to_rows(live.storages.at(home.storage), home, rows);
  }
}

void open_spaces(const Target& target, LiveWeights& live, const SpaceOpener& open, unsigned threads) {
  for (size_t i = 0; i < live.tensors.size(); ++i) {
    std::shared_ptr<MemorySpace>& space = live.spaces[live.tensors[i].device];
    if (!space) space = open(target.at(live.ids[i]).meta.device, threads);
  }
  for (auto& [index, storage] : live.storages) storage.space = live.spaces.at(storage.device);
}

/// One block for each device: few large allocations are fast, and do not fragment.
void allocate(const Target& target, LiveWeights& live) {
  std::vector<uint64_t> offsets;
  for (const auto& [index, storage] : live.storages) {
    uint64_t& total = live.bytes_by_device[storage.device];
    total = checked_add(offsets.emplace_back(round_up(total, kAllocationAlignment)), storage.size);
  }
  for (const auto& [device, total] : live.bytes_by_device) {
    if (const uint64_t free = live.spaces.at(device)->free_bytes(); total > free) {
      fail_out_of_memory(
          "{} does not fit on {}: its weights need {} bytes there, and {} are free; --place and --shard spread them",
          target.name, device, total, free);
    }
  }
  std::map<std::string, Allocation> blocks;
  for (const auto& [device, total] : live.bytes_by_device) blocks[device] = live.spaces.at(device)->allocate(total);
  auto offset = offsets.begin();
  for (auto& [index, storage] : live.storages) {
    const Allocation& block = blocks.at(storage.device);
    storage.memory = Allocation(block, block.get() + *offset++);
  }
}

void point_at_memory(const Target& target, LiveWeights& live) {
  for (size_t i = 0; i < live.tensors.size(); ++i) {
    ResidentTensor& tensor = live.tensors[i];
    const Home& home = target.at(live.ids[i]).homes[0];
    const ResidentStorage& storage = live.storages.at(home.storage);
    const uint64_t start =
        bytes_of(home.layout.offset + tensor.first_row * row_length_of(home.layout.shape), home.dtype);
    tensor.data = std::shared_ptr<void>(
        storage.memory, storage.memory.get() + (element_count(tensor.shape) == 0 ? 0 : start - storage.begin_byte));
  }
}

}  // namespace

void lay_out(Plan& plan, LiveWeights& live, const SpaceOpener& open, unsigned threads) {
  Target& target = plan.reshape();
  Faults faults;
  for (const size_t model : plan.models)
    place_weights(target.models[model], Placement(target.models[model], live.options), faults);
  const TensorSet named = target.tensors(live.options.model);
  list_tensors(plan, named, live);
  if (asks_for_shard(live.options.shard))
    keep_own_rows(target, choose_tables(live.options.shard, named, &target), live, faults);
  open_spaces(target, live, open, threads);
  faults.refuse_if_any(fmt::format("cannot load {}", target.name));
  allocate(target, live);
  point_at_memory(target, live);
}

}  // namespace pt2kit
