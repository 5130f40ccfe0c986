#include "lib/plan/planned_values.h"

#include <algorithm>
#include "formats/io/buffer.h"
#include "formats/io/file.h"
#include "lib/plan/storage_plan.h"

namespace pt2kit {

/// Those of all the storages, so that their number does not grow with the model.
struct PlannedValues::RecentTiles {
  std::mutex mutex;
  std::deque<std::pair<std::pair<const ByteSource*, uint64_t>, std::shared_ptr<const Buffer>>> tiles;
};

namespace {

class PlannedBytes final : public ByteSource {
 public:
  PlannedBytes(const Bytes& base, std::vector<ViewEdit> edits, bool is_counted,
               std::shared_ptr<PlannedValues::RecentTiles> recent)
      : ByteSource(base->name(), base->size()),
        recent_(std::move(recent)),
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
      } else if (plan_.is_verbatim(*tile)) {
        plan_.base().read(offset, out.first(size));
      } else {
        std::memcpy(out.data(), recent_tile(*tile)->data() + (offset - tile->offset), size);
      }
      offset += size;
      out = out.subspan(size);
    }
  }

  /// Codecs read in small pieces, and each would otherwise run the edits on a whole tile.
  std::shared_ptr<const Buffer> recent_tile(const StoragePlan::Tile& tile) const {
    constexpr size_t kKeptTiles = 16;
    std::unique_lock lock(recent_->mutex);
    const std::pair<const ByteSource*, uint64_t> key(this, tile.offset);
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

  std::shared_ptr<PlannedValues::RecentTiles> recent_;
  Outcome ignored_;
  bool is_read_by_tiles_;
  StoragePlan plan_;
  std::vector<StoragePlan::Tile> tiles_;
  mutable std::mutex mutex_;
  mutable Bytes copy_;
};

}  // namespace

const Bytes& PlannedValues::bytes_of_storage(size_t storage) {
  if (!recent_) recent_ = std::make_shared<RecentTiles>();
  Bytes& bytes = storages_[storage];
  if (bytes) return bytes;
  bytes = target_.storages[storage].bytes;
  if (const auto edits = edits_.find(storage); edits != edits_.end() && !edits->second.empty())
    bytes = std::make_shared<PlannedBytes>(bytes, std::move(edits->second), tallies_ == Tallies::counted, recent_);
  return bytes;
}

Tensor PlannedValues::of(WeightId id) {
  const Home& home = target_.at(id).homes.at(0);
  return Tensor::view(home.dtype, bytes_of_storage(home.storage), home.layout);
}

Target PlannedValues::as_target() {
  Target planned = target_;
  for (size_t index = 0; index < planned.storages.size(); ++index) planned.storages[index] = {bytes_of_storage(index)};
  return planned;
}

Codes planned_codes(const Plan& plan, PlannedValues& planned, const QuantizedIndex::Entry& entry) {
  const QuantizedWeight& weight = *entry.weight;
  const auto read = [&](const QuantizedPart& part) {
    const Tensor whole = planned.of(entry.parts[static_cast<size_t>(&part - weight.parts.data())]);
    const Bytes& bytes = whole.pieces[0].bytes;
    return bytes == part.values.pieces[0].bytes ? part.values
                                                : Tensor::view(whole.dtype, bytes, part.values.pieces[0].layout);
  };
  const auto changed = plan.graph_scales.find(entry.parts[0]);
  return weight.codes_from(read, changed == plan.graph_scales.end() ? weight.graph_scale : changed->second);
}

}  // namespace pt2kit
