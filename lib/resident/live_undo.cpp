#include "lib/resident/live_undo.h"

#include <algorithm>

#include "lib/edit/staged_tile.h"
#include "lib/sink/undo_output.h"

namespace pt2kit {
namespace {

class LiveComparison {
 public:
  LiveComparison(const Plan& plan, const LiveWeights& live) : live_(live), edits_(plan.edits_by_storage()) {}

  /// A weight has no comparer if it is sliced, or if edits of other views may reach its bytes.
  TileComparer comparer_for(WeightId id) {
    const StorageView& view = live_.target.at(id).views[0];
    const auto storage = live_.storages.find(view.storage);
    if (storage == live_.storages.end()) return {};
    std::optional<ViewEdits> edits = own_edits(view);
    if (!edits) return {};
    return [this, &storage = storage->second, edits = std::move(*edits)](Range range) {
      StagedTiles tiles(*storage.space, bytes_of(range.count, edits.dtype));
      StagedTile staged(tiles, storage.view(edits.dtype, edits.layout), nullptr, range, ignored_checksum_);
      try {
        if (!edits.edits.empty()) edits.apply_to(staged, range);
        return staged.compare_with_live();
      } catch (...) {
        staged.wait();  // The queued work uses staging that another thread may take as soon as `tiles` is gone.
        throw;
      }
    };
  }

 private:
  std::optional<ViewEdits> own_edits(const StorageView& view) {
    std::vector<ViewEdits> views = group_by_view(uncounted(edits_[view.storage]));
    const auto is_own = [&](const ViewEdits& other) {
      return other.dtype == view.dtype && other.layout.same_view(view.layout);
    };
    if (std::ranges::none_of(views, is_own)) views.push_back({view.dtype, view.layout, {}});
    std::ranges::stable_sort(views, {}, &ViewEdits::begin_byte);
    if (may_overlap(views)) return std::nullopt;
    ViewEdits own = std::move(*std::ranges::find_if(views, is_own));
    for (ViewEdit& edit : own.edits) edit.outcome = &ignored_outcome_;
    return own;
  }

  const LiveWeights& live_;
  StorageEdits edits_;
  // The sink runs the edits again, and counts what they meet then.
  Outcome ignored_outcome_;
  ChecksumUpdate ignored_checksum_;
};

}  // namespace

void write_live_undo(Operation& operation, Plan& plan, const LiveWeights& live, const Provenance& provenance,
                     const Path& path) {
  LiveComparison comparison(plan, live);
  PendingWrites pending(live.spaces);
  write_undo(operation, plan, provenance, path, [&](WeightId id) { return comparison.comparer_for(id); });
  pending.finish();
}

}  // namespace pt2kit
