#include "lib/resident/lay_out.h"

#include <unistd.h>

#include "gpu/queued_reads.h"
#include "lib/extract/sharding.h"
#include "lib/fill/placement.h"
#include "lib/resident/converted_views.h"

namespace pt2kit {
namespace {

/// A shard also holds the rest of the chunks that its rows reach into, so that it can check a delta's hashes.
Range whole_chunks_around(Range elements, int64_t count) {
  const int64_t first = elements.first / kChunkElements * kChunkElements;
  return elements.count == 0 ? elements
                             : Range{first, std::min(round_up(elements.end(), kChunkElements), count) - first};
}

/// Lists the tensors that have values, each with one view, and the storages behind them.
void list_tensors(Plan& plan, const TensorSet& named, LiveWeights& live) {
  Target& target = plan.reshape();
  const std::vector<WeightId> all = target.tensor_ids(plan.models);
  for (size_t i = 0; i < all.size(); ++i) {
    Weight& weight = target.at(all[i]);
    const std::string& name = named.tensors[i].name;
    if (weight.views.empty()) {
      plan.report.warnings.push_back(fmt::format("{} is not loaded: it is {}", name, weight.meta.opaque));
      continue;
    }
    weight.views.resize(1);
    const StorageView& view = weight.views[0];
    const std::string device = weight.meta.device.text();
    live.storages.emplace(view.storage,
                          ResidentStorage{.device = device, .size = target.storages[view.storage].bytes->size()});
    add_tensor(live, all[i],
               {.name = name,
                .dtype = weight.meta.dtype_name(),
                .device = device,
                .shape = view.layout.shape,
                .strides = view.layout.strides});
  }
}

/// Turns the storage of a table into one slice of it. `tensors` are the indices of the table's names.
void slice_table(const Target& target, const std::vector<size_t>& tensors, LiveWeights& live) {
  const StorageView& view = target.at(live.ids[tensors[0]]).views[0];
  const Range rows = shard_rows(live.options.shard, view.layout.shape[0]);
  const int64_t row_length = row_length_of(view.layout.shape);
  const int64_t count = view.layout.count();
  const Range held =
      whole_chunks_around(intersect({rows.first * row_length, rows.count * row_length}, {0, count}), count);
  SlicedTensor& table = add_sliced_tensor(live, target);
  table.slices.push_back({.box = Box(count, held),
                          .view = {nullptr, view.dtype, Layout::row_major({held.count})},
                          .device = live.storages.at(view.storage).device});
  live.storages.erase(view.storage);
  for (const size_t index : tensors) {
    table.ids.push_back(live.ids[index]);
    ResidentTensor& tensor = live.tensors[index];
    tensor.sharded = true;
    tensor.origin.resize(tensor.shape.size());
    tensor.origin[0] = tensor.first_row = rows.first;
    tensor.total_rows = std::exchange(tensor.shape[0], rows.count);
  }
}

void keep_own_rows(const Target& target, const std::set<std::string>& tables, LiveWeights& live, Faults& faults) {
  const auto view_of = [&](size_t tensor) -> const StorageView& { return target.at(live.ids[tensor]).views[0]; };
  std::map<size_t, std::vector<size_t>> names_by_storage;
  for (size_t i = 0; i < live.tensors.size(); ++i) {
    if (tables.contains(live.tensors[i].name)) names_by_storage[view_of(i).storage].push_back(i);
  }
  for (size_t i = 0; i < live.tensors.size(); ++i) {
    const auto table = names_by_storage.find(view_of(i).storage);
    if (table == names_by_storage.end()) continue;
    if (!view_of(i).layout.is_row_major() || !view_of(i).layout.same_view(view_of(table->second[0]).layout) ||
        !tables.contains(live.tensors[i].name))
      faults.add("{}: only a row-major table with a storage of its own can be sharded", live.tensors[i].name);
  }
  for (const auto& [storage, names] : names_by_storage) slice_table(target, names, live);
}

void open_spaces(const Target& target, LiveWeights& live, const SpaceOpener& open, unsigned threads) {
  for (size_t i = 0; i < live.tensors.size(); ++i) {
    std::shared_ptr<MemorySpace>& space = live.spaces[live.tensors[i].device];
    if (!space) space = open(target.at(live.ids[i]).meta.device, threads);
  }
}

/// Calls `visit(holder, size, alignment)` for each storage and each slice. Both have a device, a space and memory. The
/// storages of a run come one after another, and only the first is aligned.
template <typename Visit>
void for_each_holder(LiveWeights& live, const std::vector<std::vector<size_t>>& runs, const Visit& visit) {
  std::set<size_t> in_runs;
  for (const std::vector<size_t>& run : runs) {
    for (const size_t index : run)
      visit(live.storages.at(index), live.storages.at(index).size, index == run[0] ? kAllocationAlignment : 1);
    in_runs.insert(run.begin(), run.end());
  }
  for (auto& [index, storage] : live.storages) {
    if (!in_runs.contains(index)) visit(storage, storage.size, kAllocationAlignment);
  }
  for (auto& [index, table] : live.sliced) {
    for (LiveSlice& slice : table.slices)
      visit(slice, bytes_of(slice.box.count(), slice.view.dtype), kAllocationAlignment);
  }
}

/// Makes a block wait, before it is freed, for the work that leases have covered. CUDA's own freeing need not wait.
Allocation outliving_readers(const Allocation& block, const Spaces& spaces) {
  std::vector<std::shared_ptr<QueuedReads>> reads;
  for (const auto& [device, space] : spaces) {
    if (!space->is_host()) reads.push_back(space->queued_reads()->shared_from_this());
  }
  const pid_t owner = getpid();
  return {block.get(), [block, reads, owner](std::byte* /*memory*/) {
            // A forked child has none of its parent's work.
            if (getpid() != owner) return;
            for (const auto& queued : reads) queued->wait();
          }};
}

/// Takes one block on each device, since few large allocations are fast and do not fragment.
void allocate(const Target& target, LiveWeights& live, const std::vector<std::vector<size_t>>& runs) {
  std::vector<uint64_t> offsets;
  for_each_holder(live, runs, [&](const auto& holder, uint64_t size, uint64_t alignment) {
    uint64_t& total = live.bytes_by_device[holder.device];
    total = checked_add(offsets.emplace_back(round_up(total, alignment)), size);
  });
  for (const auto& [device, total] : live.bytes_by_device) {
    if (const uint64_t free = live.spaces.at(device)->free_bytes(); total > free) {
      fail_out_of_memory(
          "{} does not fit on {}: its weights need {} bytes there, and {} are free; --place and --shard spread them",
          target.name, device, total, free);
    }
  }
  std::map<std::string, Allocation> blocks;
  for (const auto& [device, total] : live.bytes_by_device)
    blocks[device] = outliving_readers(live.spaces.at(device)->allocate(total), live.spaces);
  auto offset = offsets.begin();
  for_each_holder(live, runs, [&](auto& holder, uint64_t /*size*/, uint64_t /*alignment*/) {
    const Allocation& block = blocks.at(holder.device);
    holder.space = live.spaces.at(holder.device);
    holder.memory = Allocation(block, block.get() + *offset++);
  });
}

void point_at_memory(const Target& target, LiveWeights& live) {
  std::map<WeightId, const LiveSlice*> shards;
  for (auto& [index, table] : live.sliced) {
    table.slices[0].view.base = table.slices[0].memory.get();
    for (const WeightId id : table.ids) shards.emplace(id, table.slices.data());
  }
  for (size_t i = 0; i < live.tensors.size(); ++i) {
    ResidentTensor& tensor = live.tensors[i];
    const StorageView& view = target.at(live.ids[i]).views[0];
    const LiveSlice* shard = tensor.sharded ? shards.at(live.ids[i]) : nullptr;
    const Allocation& memory = shard != nullptr ? shard->memory : live.storages.at(view.storage).memory;
    const int64_t first = shard != nullptr
                              ? tensor.first_row * row_length_of(view.layout.shape) - shard->box.span().first
                              : view.layout.offset;
    tensor.data = std::shared_ptr<void>(
        memory, memory.get() + (element_count(tensor.shape) == 0 ? 0 : bytes_of(first, view.dtype)));
  }
}

}  // namespace

void add_tensor(LiveWeights& live, WeightId id, ResidentTensor tensor) {
  live.tensor_index.emplace(tensor.name, live.tensors.size());
  live.tensors.push_back(std::move(tensor));
  live.ids.push_back(id);
}

SlicedTensor& add_sliced_tensor(LiveWeights& live, const Target& target) {
  return live.sliced[target.storages.size() + live.sliced.size()];
}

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
  const ConvertedViews views(target, live);
  allocate(target, live, views.runs());
  point_at_memory(target, live);
  live.converted = views.tensors();
}

}  // namespace pt2kit
