#include "lib/resident/load.h"

#include "lib/plan/fill.h"
#include "lib/plan/placement.h"
#include "lib/plan/sharding.h"
#include "lib/resident/lay_out.h"
#include "lib/resident/load_scan.h"
#include "lib/sink/sink.h"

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

/// Writes every byte of the live storages.
class LoadSink final : public Sink {
 public:
  LoadSink(const Plan& plan, const LiveWeights& live) : live_(live), scan_(plan, live) {}

  void judge(Operation& operation, Plan& plan) override { scan_.judge(plan, operation.rules(), operation.job()); }

  void run(Operation& operation, Plan& plan) override {
    struct Task {
      size_t index;
      const ResidentStorage* storage;
      const StoragePlan* plan;
      StoragePlan::Tile tile;
    };
    Job& job = operation.job();
    StorageEdits edits = plan.edits_by_storage();
    std::deque<StoragePlan> contents;
    std::vector<Task> tasks;
    for (const auto& [index, storage] : live_.storages) {
      const StoragePlan& content = contents.emplace_back(plan.result().storages[index].bytes, std::move(edits[index]));
      for (const StoragePlan::Tile& tile : storage.tiles_of(content, Lane::kLargestTile)) {
        tasks.push_back({index, &storage, &content, tile});
        job.expect(tile.size);
      }
    }
    const auto write = live_.options.verify ? &Lane::write_verified : &Lane::write;
    PendingWrites pending(live_.spaces);
    job.for_each(tasks.size(), [&](size_t index) {
      const Task& task = tasks[index];
      std::byte* to = task.storage->memory.get() + (task.tile.offset - task.storage->begin_byte);
      std::invoke(write, task.storage->space->lane(), to, task.tile.size, [&](std::byte* out) {
        task.plan->produce(task.tile, out);
        scan_.search(task.index, task.tile, out);
      });
      job.advance(task.tile.size);
    });
    pending.finish();
  }

 private:
  const LiveWeights& live_;
  LoadScan scan_;
};

LoadOptions on_current_gpu(LoadOptions options) {
  options.device = with_current_gpu(options.device);
  for (auto& [key, device] : options.place) device = with_current_gpu(device);
  return options;
}

/// The plan's result, with memory in the place of files.
Target live_target(Plan& plan, const std::map<size_t, ResidentStorage>& storages) {
  Target target = std::move(plan.reshape());
  target.notes = plan.notes;
  for (size_t index = 0; index < target.storages.size(); ++index) {
    const uint64_t size = target.storages[index].bytes->size();
    const auto live = storages.find(index);
    target.storages[index] = {live == storages.end() ? zero_bytes(size)
                                                     : std::make_shared<LiveBytes>(target.name, size, live->second)};
  }
  return target;
}

}  // namespace

OnDamage on_damage_for(const LoadOptions& options) {
  return asks_for_shard(options.shard) || !options.verify ? OnDamage::ignore : OnDamage::fail;
}

LiveWeights load_weights(Operation& operation, const Target& target, const LoadOptions& options,
                         const SpaceOpener& open) {
  LiveWeights live{.models = target.select_models(options.model), .options = on_current_gpu(options)};
  Plan plan(target, live.models);
  plan.bystanders.clear();  // They are not loaded.
  if (asks_for_shard(options.shard)) plan.report.notes.emplace_back(kPartialReadNote);
  check_place_keys(target, live.models, live.options);
  // A GPU that was asked for must be there, even if nothing ends up on it.
  if (!options.device.empty()) {
    const Device device = parse_target_device(live.options.device);
    live.spaces[device.text()] = open(device, operation.job().threads());
  }
  plan_fill(operation, plan, live.options);
  if (options.weights.empty() && !plan.notes.is_modified) plan.notes.channel_mark = target.notes.channel_mark;
  operation.inherit_permissions();
  live.readers = operation.readers();
  lay_out(plan, live, open, operation.job().threads());
  LoadSink sink(plan, live);
  live.report = carry_out(operation, plan, sink);
  live.report.unchanged.clear();
  live.target = live_target(plan, live.storages);
  return live;
}

}  // namespace pt2kit
