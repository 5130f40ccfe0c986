#pragma once

#include "formats/support/job.h"
#include "lib/edit/view_edit.h"

namespace pt2kit {

/// The new content of one storage, as tiles that threads produce independently. Every sink consumes these.
class StoragePlan {
 public:
  struct Tile {
    uint64_t offset = 0;
    uint64_t size = 0;
    const ViewEdits* view = nullptr;  // The view is null where the bytes are only copied.
  };

  /// A tile for a sink that can write through any layout.
  struct Part {
    const ViewEdits* view = nullptr;
    Range range;
  };

  explicit StoragePlan(Bytes base, std::vector<ViewEdit> edits = {});

  const ByteSource& base() const { return *base_; }
  uint64_t size() const { return base_->size(); }

  /// Tiles that cover the storage, in order, of about `tile_bytes` each.
  std::vector<Tile> tiles(uint64_t tile_bytes) const;
  /// Tiles that cover just what the edits may change.
  std::vector<Tile> changed_tiles(uint64_t tile_bytes) const;
  std::vector<Part> changed_parts(uint64_t tile_bytes) const;
  bool is_verbatim(const Tile& tile) const { return tile.view == nullptr && !uses_copy_; }

  /// Whether each tile is made from its own bytes alone, and not from a temporary copy of the storage.
  bool is_made_by_tiles() const { return !uses_copy_; }
  /// The edits of exactly this view, if there are any and the storage is made by tiles.
  const ViewEdits* edits_of(DType dtype, const Layout& layout) const;
  bool takes_values_from_gpu() const;
  /// Whether the edits give every byte of the storage a value without reading any.
  bool overwrites_all() const;

  /// Makes a tile. Call it once for each tile, because the edits count what they meet. `present` has the tile's bytes,
  /// if the caller has read them, and may be `out`.
  void produce(const Tile& tile, std::byte* out, const std::byte* present = nullptr) const;
  /// Turns a tile's present values into the new ones a second time, and counts nothing.
  static void produce_again(const Tile& tile, std::byte* values);
  void produce(const Part& part, StagedTile& staged) const;

 private:
  Bytes base_;
  std::vector<ViewEdits> views_;
  /// A view of all the storage's bytes. If the edited views may overlap, parts are cut from this view instead.
  std::optional<ViewEdits> as_bytes_;
  /// Views that overlap or have gaps are applied to a temporary copy, which lives until its last tile is taken.
  bool uses_copy_ = false;
  mutable std::mutex mutex_;
  mutable Bytes copy_;
  mutable uint64_t produced_bytes_ = 0;
};

/// A tile size that is large enough for the disk, and small enough that all of a job's threads together hold little.
uint64_t tile_bytes_for(const Job& job);

}  // namespace pt2kit
