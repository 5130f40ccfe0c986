#pragma once

#include <deque>

#include "formats/io/buffer.h"
#include "lib/edit/storage_plan.h"

namespace pt2kit {

/// The last tiles that were made for short reads. Many storages share one such cache, so that its size does not grow
/// with the model.
struct RecentTiles {
  using Key = std::pair<const ByteSource*, uint64_t>;

  std::mutex mutex;
  std::deque<std::pair<Key, std::shared_ptr<const Buffer>>> tiles;
};

/// A storage as some edits leave it. Reading runs the edits on the bytes that are read.
class EditedBytes final : public ByteSource {
 public:
  EditedBytes(const Bytes& base, const std::vector<ViewEdit>& edits, std::shared_ptr<RecentTiles> recent);

  /// The edits of exactly this view, if no other edit reaches its bytes and it can be read range by range.
  const ViewEdits* edits_of(DType dtype, const Layout& layout) const;

 private:
  void read_within(uint64_t offset, ByteSpan out) const override;
  void read_from_tile(const StoragePlan::Tile& tile, uint64_t offset, ByteSpan out) const;
  std::shared_ptr<const Buffer> recent_tile(const StoragePlan::Tile& tile) const;
  Bytes whole_copy() const;

  std::shared_ptr<RecentTiles> recent_;
  StoragePlan plan_;
  bool is_read_by_tiles_;
  std::vector<StoragePlan::Tile> tiles_;
  mutable std::mutex mutex_;
  mutable Bytes copy_;
};

}  // namespace pt2kit
