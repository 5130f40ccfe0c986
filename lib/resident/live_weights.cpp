#include "lib/resident/live_weights.h"

namespace pt2kit {

std::vector<StoragePlan::Tile> ResidentStorage::tiles_of(const StoragePlan& plan, uint64_t tile_bytes) const {
  std::vector<StoragePlan::Tile> tiles;
  for (const StoragePlan::Tile& tile : plan.tiles(tile_bytes)) {
    const Range part = intersect({static_cast<int64_t>(tile.offset), static_cast<int64_t>(tile.size)}, held_bytes);
    if (part.count > 0)
      tiles.push_back({static_cast<uint64_t>(part.first), static_cast<uint64_t>(part.count), tile.view});
  }
  return tiles;
}

DeviceView ResidentStorage::view(DType dtype, const Layout& layout) const {
  const uint64_t start = bytes_of(layout.offset, dtype);
  if (!held) return {memory.get() + start, 0, dtype, {layout.shape, layout.strides}};
  return {
      memory.get(), static_cast<int64_t>((begin_byte - start) / size_of(dtype)), dtype, {layout.shape, layout.strides}};
}

PendingWrites::~PendingWrites() {
  for (const auto& [device, space] : spaces_) {
    if (!finished_) space->abandon();
  }
}

void PendingWrites::finish() {
  for (const auto& [device, space] : spaces_) space->finish();
  finished_ = true;
}

}  // namespace pt2kit
