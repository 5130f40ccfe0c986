#include "lib/resident/check_resident.h"

#include "formats/io/buffer.h"
#include "lib/delta/delta_plan.h"
#include "lib/edit/storage_plan.h"
#include "lib/fill/fill.h"
#include "lib/open/open_target.h"
#include "lib/plan/planned_values.h"

namespace pt2kit {

void check_resident(const LiveWeights& live, const Path& path, const DeltaPaths& deltas, const DeltaOptions& options,
                    const Execution& execution) {
  Operation operation(execution, OnDamage::ignore);
  operation.follow(live.options, live.options.names.exclude);
  const Job& job = operation.job();
  const OpenTarget target = open_target(operation, locate(operation, path), {}, live.options.names.key);
  Plan whole(target.weights(), live.models);
  whole.bystanders.clear();
  plan_fill(operation, whole, live.options);
  operation.follow(options, options.names.exclude);
  if (!deltas.empty()) plan_deltas(operation, whole, deltas, options, DeltaPlanner::Purpose::describe);
  const auto fail_differing = [&] {
    fail_device("the weights in memory differ from those in {}, so the timings mean nothing", path.string());
  };
  StorageEdits edits = whole.edits_by_storage();
  for (const auto& entry : live.storages) {
    const StoragePlan plan(whole.result().storages[entry.first].bytes, std::move(edits[entry.first]));
    const ByteSource& memory = *live.target.storages[entry.first].bytes;
    const std::vector<StoragePlan::Tile> tiles = plan.tiles(tile_bytes_for(job));
    job.for_each(tiles.size(), [&](size_t index) {
      const Buffer expected(tiles[index].size);
      const Buffer found(expected.size());
      plan.produce(tiles[index], expected.data());
      memory.read(tiles[index].offset, found.span());
      if (std::memcmp(expected.data(), found.data(), found.size()) != 0) fail_differing();
    });
  }
  PlannedValues planned(whole);
  for (const auto& [index, tensor] : live.sliced) {
    const Tensor expected = planned.of(tensor.ids[0]);
    const Tensor found = live.target.values_of(live.target.at(tensor.ids[0]).views[0]);
    for (const Range held : live.target.held_ranges(tensor.ids[0])) {
      const std::vector<Range> chunks = cut(held, kChunkElements);
      job.for_each(chunks.size(), [&](size_t i) {
        if (expected.read_string(chunks[i]) != found.read_string(chunks[i])) fail_differing();
      });
    }
  }
}

}  // namespace pt2kit
