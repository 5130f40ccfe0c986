#include "lib/plan/planned_values.h"

#include <algorithm>
#include "formats/io/buffer.h"
#include "formats/io/file.h"
#include "lib/plan/storage_plan.h"

namespace pt2kit {
namespace {

class PlannedBytes final : public ByteSource {
 public:
  PlannedBytes(const Bytes& base, std::vector<ViewEdit> edits, bool is_counted)
      : ByteSource(base->name(), base->size()),
        is_read_by_tiles_(std::ranges::all_of(edits, &Layout::is_row_major, &ViewEdit::layout) &&
                          !may_overlap(group_by_view(uncounted(edits)))),
        plan_(base, is_counted ? std::move(edits) : uncounted(std::move(edits))),
        tiles_(plan_.tiles(kChunkElements)) {}

 private:
  std::vector<ViewEdit> uncounted(std::vector<ViewEdit> edits) {
    for (ViewEdit& edit : edits) edit.outcome = &ignored_;
    return edits;
  }

  void read_within(uint64_t offset, ByteSpan out) const override {
    if (!is_read_by_tiles_) return whole_copy()->read(offset, out);
    for (auto tile = std::ranges::upper_bound(tiles_, offset, {}, &StoragePlan::Tile::offset) - 1; !out.empty();
         ++tile) {
      const uint64_t size = std::min<uint64_t>(out.size(), tile->offset + tile->size - offset);
      if (size == tile->size) {
        plan_.produce(*tile, out.data());
      } else {
        const Buffer bytes(tile->size);
        plan_.produce(*tile, bytes.data());
        std::memcpy(out.data(), bytes.data() + (offset - tile->offset), size);
      }
      offset += size;
      out = out.subspan(size);
    }
  }

  /// Reads of another layout would make each tile many times.
  Bytes whole_copy() const {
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

  Outcome ignored_;
  bool is_read_by_tiles_;
  StoragePlan plan_;
  std::vector<StoragePlan::Tile> tiles_;
  mutable std::mutex mutex_;
  mutable Bytes copy_;
};

}  // namespace

Tensor PlannedValues::of(WeightId id) {
  const Home& home = target_.at(id).homes.at(0);
  Bytes& bytes = storages_[home.storage];
  if (!bytes) {
    bytes = target_.storages[home.storage].bytes;
    if (edits_.contains(home.storage))
      bytes = std::make_shared<PlannedBytes>(bytes, std::move(edits_.at(home.storage)), tallies_ == Tallies::counted);
  }
  return Tensor::view(home.dtype, bytes, home.layout);
}

}  // namespace pt2kit
