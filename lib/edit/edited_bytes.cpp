#include "lib/edit/edited_bytes.h"

#include <algorithm>

#include "formats/io/file.h"

namespace pt2kit {

EditedBytes::EditedBytes(const Bytes& base, const std::vector<ViewEdit>& edits, std::shared_ptr<RecentTiles> recent)
    : ByteSource(base->name(), base->size()),
      recent_(std::move(recent)),
      plan_(base, edits),
      is_read_by_tiles_(plan_.is_made_by_tiles() &&
                        std::ranges::all_of(edits, &Layout::is_row_major, &ViewEdit::layout)),
      tiles_(plan_.tiles(kChunkElements)) {}

const ViewEdits* EditedBytes::edits_of(DType dtype, const Layout& layout) const {
  return is_read_by_tiles_ ? plan_.edits_of(dtype, layout) : nullptr;
}

void EditedBytes::read_within(uint64_t offset, ByteSpan out) const {
  if (!is_read_by_tiles_) return whole_copy()->read(offset, out);
  for (auto tile = std::ranges::upper_bound(tiles_, offset, {}, &StoragePlan::Tile::offset) - 1; !out.empty(); ++tile) {
    const uint64_t size = std::min<uint64_t>(out.size(), tile->offset + tile->size - offset);
    read_from_tile(*tile, offset, out.first(size));
    offset += size;
    out = out.subspan(size);
  }
}

void EditedBytes::read_from_tile(const StoragePlan::Tile& tile, uint64_t offset, ByteSpan out) const {
  const bool can_be_cut = tile.view == nullptr ||
                          (!tile.view->wants_whole_chunks() && (offset | out.size()) % size_of(tile.view->dtype) == 0);
  if (can_be_cut || out.size() == tile.size) return plan_.produce({offset, out.size(), tile.view}, out.data());
  std::memcpy(out.data(), recent_tile(tile)->data() + (offset - tile.offset), out.size());
}

// Codecs read in small pieces, and each piece would otherwise run the edits on a whole tile.
std::shared_ptr<const Buffer> EditedBytes::recent_tile(const StoragePlan::Tile& tile) const {
  constexpr size_t kKeptTiles = 16;
  std::unique_lock lock(recent_->mutex);
  const RecentTiles::Key key(this, tile.offset);
  for (const auto& [known, bytes] : recent_->tiles) {
    if (known == key) return bytes;
  }
  lock.unlock();
  const auto bytes = std::make_shared<const Buffer>(tile.size);
  plan_.produce(tile, bytes->data());
  lock.lock();
  if (recent_->tiles.size() == kKeptTiles) recent_->tiles.pop_back();
  recent_->tiles.emplace_front(key, bytes);
  return bytes;
}

// Reads of another layout would make each tile many times.
Bytes EditedBytes::whole_copy() const {
  const std::lock_guard lock(mutex_);
  if (copy_) return copy_;
  const auto copy = scratch_bytes(name(), size());
  for (const StoragePlan::Tile& tile : tiles_) {
    const Buffer bytes(tile.size);
    plan_.produce(tile, bytes.data());
    copy->write(tile.offset, bytes.span());
  }
  return copy_ = copy;
}

}  // namespace pt2kit
