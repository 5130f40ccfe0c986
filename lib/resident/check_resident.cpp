#include "lib/resident/check_resident.h"

#include "formats/io/buffer.h"
#include "lib/open/open_target.h"
#include "lib/plan/delta_plan.h"
#include "lib/plan/fill.h"
#include "lib/plan/storage_plan.h"

namespace pt2kit {

void check_resident(const LiveWeights& live, const Path& path, const DeltaPaths& deltas, const DeltaOptions& options,
                    const Execution& execution) {
  Operation operation(execution, OnDamage::ignore);
  operation.follow(live.options, live.options.names.exclude);
  const Job& job = operation.job();
  const OpenTarget target = open_target(operation, path, {}, live.options.names.key);
  Plan whole(target.weights(), live.models);
  whole.bystanders.clear();
  plan_fill(operation, whole, live.options);
  operation.follow(options, options.names.exclude);
  if (!deltas.empty()) plan_deltas(operation, whole, deltas, options, DeltaPlanner::Purpose::describe);
  StorageEdits edits = whole.edits_by_storage();
  for (const auto& entry : live.storages) {
    const StoragePlan plan(whole.result().storages[entry.first].bytes, std::move(edits[entry.first]));
    const ByteSource& memory = *live.target.storages[entry.first].bytes;
    const std::vector<StoragePlan::Tile> tiles = entry.second.tiles_of(plan, tile_bytes_for(job));
    job.for_each(tiles.size(), [&](size_t index) {
      const Buffer expected(tiles[index].size);
      const Buffer found(expected.size());
      plan.produce(tiles[index], expected.data());
      memory.read(tiles[index].offset, found.span());
      if (std::memcmp(expected.data(), found.data(), found.size()) != 0)
        fail_device("the weights in memory differ from those in {}, so the timings mean nothing", path.string());
    });
  }
}

}  // namespace pt2kit
