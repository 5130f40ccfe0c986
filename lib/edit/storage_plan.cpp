#include "lib/edit/storage_plan.h"

#include <algorithm>

#include "formats/io/buffer.h"
#include "lib/edit/staged_tile.h"

namespace pt2kit {
namespace {

constexpr uint64_t kPageBytes = 4096;  // Changes that lie within this distance cost the same to write together.

/// Restates a transposed or channels-last view in the order of its bytes, if every edit can follow.
bool put_in_storage_order(ViewEdits& view) {
  if (view.layout.is_row_major()) return true;
  const std::vector<size_t> order = view.layout.storage_order();
  ViewEdits reordered{view.dtype, view.layout.permuted(order), view.edits};
  if (!reordered.layout.is_row_major()) return false;
  for (ViewEdit& edit : reordered.edits) {
    edit.layout = reordered.layout;
    edit.edit = edit.edit->permuted(order);
    if (!edit.edit) return false;
  }
  view = std::move(reordered);
  return true;
}

int64_t tile_elements(uint64_t tile_bytes, DType dtype) {
  return std::max<int64_t>(static_cast<int64_t>(tile_bytes / size_of(dtype)) / kChunkElements, 1) * kChunkElements;
}

StoragePlan::Tile tile_of(const ViewEdits& view, Range range) {
  return {view.begin_byte() + bytes_of(range.first, view.dtype), bytes_of(range.count, view.dtype), &view};
}

Range range_of(const StoragePlan::Tile& tile) {
  const uint64_t width = size_of(tile.view->dtype);
  return {static_cast<int64_t>((tile.offset - tile.view->begin_byte()) / width),
          static_cast<int64_t>(tile.size / width)};
}

/// Reads the tile's old values in blocks that stay in the cache.
Distance distance_from(const ByteSource& base, const StoragePlan::Tile& tile, const std::byte* values) {
  const Buffer block(std::min<uint64_t>(tile.size, 128 << 10));
  Distance total;
  for (uint64_t done = 0; done < tile.size; done += block.size()) {
    const ByteSpan old = block.span().first(std::min<uint64_t>(block.size(), tile.size - done));
    base.read(tile.offset + done, old);
    total.merge(distance_between(tile.view->dtype, old.data(), values + done, old.size() / size_of(tile.view->dtype)));
  }
  return total;
}

}  // namespace

StoragePlan::StoragePlan(Bytes base, std::vector<ViewEdit> edits)
    : base_(std::move(base)), views_(group_by_view(std::move(edits))) {
  if (may_overlap(views_)) as_bytes_ = ViewEdits{DType::uint8, Layout::row_major({static_cast<int64_t>(size())}), {}};
  uses_copy_ = as_bytes_ || !std::all_of(views_.begin(), views_.end(), put_in_storage_order);
}

std::vector<StoragePlan::Tile> StoragePlan::tiles(uint64_t tile_bytes) const {
  std::vector<Tile> out;
  uint64_t at = 0;
  const auto copy_up_to = [&](uint64_t end) {
    for (; at < end; at += out.back().size) out.push_back({at, std::min(tile_bytes, end - at)});
  };
  for (const ViewEdits& view : views_) {
    if (uses_copy_) break;
    copy_up_to(view.begin_byte());
    for (const Range range : cut({0, view.layout.count()}, tile_elements(tile_bytes, view.dtype)))
      out.push_back(tile_of(view, range));
    at = view.end_byte();
  }
  copy_up_to(size());
  return out;
}

std::vector<StoragePlan::Tile> StoragePlan::changed_tiles(uint64_t tile_bytes) const {
  if (uses_copy_) return tiles(tile_bytes);
  std::vector<Tile> out;
  for (const ViewEdits& view : views_) {
    const auto gap = static_cast<int64_t>(kPageBytes / size_of(view.dtype));
    for (const Range range : view.touched(gap, tile_elements(tile_bytes, view.dtype)))
      out.push_back(tile_of(view, range));
  }
  return out;
}

std::vector<StoragePlan::Part> StoragePlan::changed_parts(uint64_t tile_bytes) const {
  std::vector<Part> parts;
  for (const ViewEdits& view : as_bytes_ ? std::span(&*as_bytes_, 1) : std::span(views_)) {
    const int64_t longest = tile_elements(tile_bytes, view.dtype);
    // A staged tile keeps only the positions that change, so gaps cost nothing, unless it must go through the host.
    const int64_t gap = view.has_values_to_compare() ? static_cast<int64_t>(kPageBytes / size_of(view.dtype)) : longest;
    for (const Range range : as_bytes_ ? cut({0, view.layout.count()}, longest) : view.touched(gap, longest))
      parts.push_back({&view, range});
  }
  return parts;
}

const ViewEdits* StoragePlan::edits_of(DType dtype, const Layout& layout) const {
  const auto view = std::ranges::lower_bound(views_, bytes_of(layout.offset, dtype), {}, &ViewEdits::begin_byte);
  return !uses_copy_ && view != views_.end() && view->dtype == dtype && view->layout.same_view(layout) ? &*view
                                                                                                       : nullptr;
}

bool StoragePlan::takes_values_from_gpu() const {
  return std::ranges::any_of(views_, [](const ViewEdits& view) {
    return view.replacement() != nullptr && view.replacement()->source.device_bytes() != nullptr;
  });
}

bool StoragePlan::overwrites_all() const {
  uint64_t covered = 0;
  for (const ViewEdits& view : views_) {
    if (!view.needs_present_values()) covered += bytes_of(view.layout.count(), view.dtype);
  }
  return !as_bytes_ && covered == size();
}

void StoragePlan::produce(const Part& part, StagedTile& staged) const {
  if (!as_bytes_) return part.view->apply_to(staged, part.range);
  staged.make_on_host(false, [&](std::byte* out) { produce(tile_of(*part.view, part.range), out); });
}

void StoragePlan::produce(const Tile& tile, std::byte* out, const std::byte* present) const {
  if (uses_copy_) {
    std::unique_lock lock(mutex_);
    if (!copy_) copy_ = edit_in_copy(base_, views_);
    const Bytes copy = copy_;
    produced_bytes_ += tile.size;
    if (produced_bytes_ == size()) copy_.reset();
    lock.unlock();
    return copy->read(tile.offset, {out, tile.size});
  }
  const bool reads_present = tile.view == nullptr || tile.view->needs_present_values();
  if (reads_present && present == nullptr) base_->read(tile.offset, {out, tile.size});
  if (reads_present && present != nullptr && present != out) std::memcpy(out, present, tile.size);
  if (tile.view == nullptr) return;
  ChangeMeter* meter = tile.view->meter();
  const Buffer kept(meter != nullptr && reads_present && present == nullptr ? tile.size : 0);
  if (kept.size() > 0) present = static_cast<std::byte*>(std::memcpy(kept.data(), out, tile.size));
  const Range range = range_of(tile);
  tile.view->apply(range, out);
  if (meter == nullptr) return;
  meter->add(range.first,
             {present != nullptr ? distance_between(tile.view->dtype, present, out, static_cast<size_t>(range.count))
                                 : distance_from(*base_, tile, out),
              range.count});
}

void StoragePlan::produce_again(const Tile& tile, std::byte* values) {
  ViewEdits{tile.view->dtype, tile.view->layout, uncounted(tile.view->edits)}.apply(range_of(tile), values);
}

uint64_t tile_bytes_for(const Job& job) {
  constexpr uint64_t kBudget = uint64_t{32} << 20;
  return std::clamp<uint64_t>(std::bit_floor(kBudget / job.threads()), 256 << 10, 2 << 20);
}

}  // namespace pt2kit
