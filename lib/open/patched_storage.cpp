#include "lib/open/patched_storage.h"

#include <algorithm>
#include <atomic>
#include <mutex>
#include <unordered_map>
#include <unordered_set>
#include "formats/io/buffer.h"
#include "formats/io/file.h"
#include "formats/support/fail.h"
#include "formats/support/per_thread.h"

namespace pt2kit {
namespace {

/// So that a thread that reads a chunk in small pieces makes it once.
struct LastChunk {
  std::pair<uint64_t, uint64_t> place;  // The storage's serial number, and where the chunk begins in it.
  std::vector<std::byte> values;
};

class PatchedStorage final : public ByteSource {
 public:
  PatchedStorage(Bytes base, std::shared_ptr<const PackedDelta> delta, std::vector<PatchedView> views)
      : ByteSource(base->name(), base->size()),
        base_(std::move(base)),
        delta_(std::move(delta)),
        views_(std::move(views)),
        lie_apart_(lie_apart(views_)) {}

 private:
  void make_chunk(const PatchedView& view, Range chunk, std::byte* out) const {
    Tensor::view(view.tensor->dtype, base_, view.layout).read(chunk, out);
    const StepTally tally = delta_->apply(*view.tensor, chunk, out);
    if (tally.foreign_chunks + tally.result_chunks + tally.wrong_results > 0)
      delta_->fail_decoding(*view.tensor, "it does not fit the snapshot");
  }

  void read_within(uint64_t offset, ByteSpan out) const override {
    if (!lie_apart_) return whole_copy()->read(offset, out);
    while (!out.empty()) {
      const auto view = std::ranges::upper_bound(views_, offset, {}, &PatchedView::end_byte);
      const uint64_t gap =
          std::min<uint64_t>(out.size(), std::max(view == views_.end() ? size() : view->begin_byte(), offset) - offset);
      base_->read(offset, out.first(gap));
      const uint64_t done = gap > 0 ? gap : read_from_chunk(*view, offset, out);
      offset += done;
      out = out.subspan(done);
    }
  }

  /// Reads as far as the end of one chunk, and returns how far that was.
  uint64_t read_from_chunk(const PatchedView& view, uint64_t offset, ByteSpan out) const {
    const DType dtype = view.tensor->dtype;
    const int64_t first =
        static_cast<int64_t>((offset - view.begin_byte()) / size_of(dtype)) / kChunkElements * kChunkElements;
    const Range chunk{first, std::min(kChunkElements, view.layout.count() - first)};
    const uint64_t begin = view.begin_byte() + bytes_of(first, dtype);
    const uint64_t count = std::min<uint64_t>(out.size(), begin + bytes_of(chunk.count, dtype) - offset);
    if (count == bytes_of(chunk.count, dtype)) {
      make_chunk(view, chunk, out.data());
      return count;
    }
    auto& last = per_thread<LastChunk>();
    if (last.place != std::pair(serial_, begin)) {
      last.place = {};
      last.values.resize(bytes_of(chunk.count, dtype));
      make_chunk(view, chunk, last.values.data());
      last.place = {serial_, begin};
    }
    std::memcpy(out.data(), last.values.data() + (offset - begin), count);
    return count;
  }

  // Each view is made from the base, so those that overlap write the same values.
  Bytes whole_copy() const {
    constexpr uint64_t kBlockBytes = 1 << 20;
    const std::lock_guard lock(mutex_);
    if (copy_) return copy_;
    const auto copy = scratch_bytes(name(), size());
    for (uint64_t at = 0; at < size(); at += kBlockBytes)
      copy->write(at, as_bytes(base_->read_string(at, std::min(kBlockBytes, size() - at))));
    for (const PatchedView& view : views_) {
      for (const Range chunk : cut({0, view.layout.count()}, kChunkElements)) {
        const Buffer values(bytes_of(chunk.count, view.tensor->dtype));
        make_chunk(view, chunk, values.data());
        write_elements(*copy, view.layout, size_of(view.tensor->dtype), chunk, values.data());
      }
    }
    return copy_ = copy;
  }

  static inline std::atomic<uint64_t> made = 0;

  Bytes base_;
  std::shared_ptr<const PackedDelta> delta_;
  std::vector<PatchedView> views_;
  bool lie_apart_;
  uint64_t serial_ = ++made;
  mutable std::mutex mutex_;
  mutable Bytes copy_;
};

}  // namespace

std::vector<std::pair<WeightId, const PackedTensor*>> weights_named_by(const PackedDelta& delta, const Target& target) {
  std::unordered_map<std::string, WeightId> by_label;
  for (const WeightId id : target.tensor_ids(target.select_models({}))) by_label.emplace(target.label_of(id), id);
  std::vector<std::pair<WeightId, const PackedTensor*>> named;
  for (const PackedTensor& tensor : delta.tensors) {
    const auto id = by_label.find(tensor.name);
    const auto fits = [&](const Home& home) { return home.dtype == tensor.dtype && home.layout.shape == tensor.shape; };
    if (id == by_label.end() || target.at(id->second).homes.empty() ||
        !std::ranges::all_of(target.at(id->second).homes, fits))
      delta.fail_decoding(tensor, fmt::format("{} has no such tensor of its dtype and shape", target.name));
    named.emplace_back(id->second, &tensor);
  }
  return named;
}

std::map<size_t, std::vector<PatchedView>> views_changed_by(const PackedDelta& delta, const Target& target) {
  std::map<size_t, std::vector<PatchedView>> changed;
  std::unordered_set<std::string> seen;
  for (const auto& [id, tensor] : weights_named_by(delta, target)) {
    if (std::ranges::all_of(tensor->chunks,
                            [](const PackedChunk& chunk) { return chunk.base_hash == chunk.result_hash; }))
      continue;
    for (const Home& home : target.at(id).homes) {
      if (seen.insert(target.values_of(home).alias_key()).second)
        changed[home.storage].push_back({home.layout, tensor});
    }
  }
  for (auto& [storage, views] : changed) std::ranges::sort(views, {}, &PatchedView::begin_byte);
  return changed;
}

bool lie_apart(const std::vector<PatchedView>& views) {
  return std::ranges::all_of(views, &Layout::is_row_major, &PatchedView::layout) &&
         std::ranges::adjacent_find(views, [](const PatchedView& a, const PatchedView& b) {
           return a.end_byte() > b.begin_byte();
         }) == views.end();
}

Bytes patched_storage(Bytes base, std::shared_ptr<const PackedDelta> delta, std::vector<PatchedView> views) {
  return std::make_shared<PatchedStorage>(std::move(base), std::move(delta), std::move(views));
}

}  // namespace pt2kit
