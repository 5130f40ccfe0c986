#include "lib/resident/check_resident.h"

#include "formats/io/buffer.h"
#include "lib/open/archive_access.h"
#include "lib/plan/delta_plan.h"
#include "lib/plan/fill.h"
#include "lib/plan/storage_plan.h"

namespace pt2kit {

void check_resident(const ResidentState& model, const Path& path, const LoadOptions& load, const DeltaPaths& deltas,
                    const DeltaOptions& delta, const Job& job) {
  ChangeReport ignored;
  Archive archive = read_archive(open_to_read(path, nullptr, job));
  const ChangeSet filling = plan_fill(archive, model.models, load, nullptr, ignored);
  const ChangeSet changes =
      deltas.empty() ? ChangeSet()
                     : plan_deltas(archive, model.models, deltas, delta, nullptr, archive.notes.version, ignored);
  auto edits = filling.edits_by_storage(archive);
  for (auto& [storage, later] : changes.edits_by_storage(archive)) {
    for (ViewEdit& edit : later) {
      edit.step += load.weights.size() + 2;  // After every source.
      edits[storage].push_back(std::move(edit));
    }
  }
  for (const auto& entry : model.storages) {
    const StoragePlan plan(archive.storages[entry.first].bytes, std::move(edits[entry.first]));
    const ByteSource& live = *model.archive.storages[entry.first].bytes;
    const std::vector<StoragePlan::Tile> tiles = entry.second.tiles_of(plan, tile_bytes_for(job));
    job.for_each(tiles.size(), [&](size_t index) {
      const Buffer expected(tiles[index].size);
      const Buffer found(expected.size());
      plan.produce(tiles[index], expected.data());
      live.read(tiles[index].offset, found.span());
      if (std::memcmp(expected.data(), found.data(), found.size()) != 0)
        fail_device("the weights in memory differ from those in {}, so the timings mean nothing", path.string());
    });
  }
}

}  // namespace pt2kit
