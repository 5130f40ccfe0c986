#include "lib/edit/view_edit.h"

#include <algorithm>
#include <functional>
#include <map>

#include "formats/io/buffer.h"
#include "formats/io/file.h"
#include "formats/tensor/tensor.h"
#include "lib/edit/staged_tile.h"

namespace pt2kit {
namespace {

// The ranges are long, because a transposed view costs a call for each run of neighbours.
constexpr int64_t kCopiedElements = 4 * kChunkElements;

std::shared_ptr<WritableBytes> scratch_copy(const ByteSource& from) {
  auto copy = scratch_bytes(from.name(), from.size());
  const Buffer block(std::min<uint64_t>(from.size(), 1 << 20));
  for (uint64_t done = 0; done < from.size(); done += block.size()) {
    const ByteSpan part = block.span().first(std::min<uint64_t>(block.size(), from.size() - done));
    from.read(done, part);
    copy->write(done, part);
  }
  return copy;
}

/// Every edit of a pass sees the storage as the pass found it, and writes only the elements that it changes.
void apply_in_copy(const ViewEdit& edit, const Bytes& before, const std::shared_ptr<WritableBytes>& after) {
  const uint64_t width = size_of(edit.dtype);
  for (const Range range : cut({0, edit.layout.count()}, kCopiedElements)) {
    const Buffer values(bytes_of(range.count, edit.dtype));
    if (!edit.edit->overwrites_all()) Tensor::view(edit.dtype, before, edit.layout).read(range, values.data());
    const bool merges = before != after && !edit.edit->overwrites_all();
    const Buffer old(merges ? values.size() : 0);
    if (merges) std::memcpy(old.data(), values.data(), old.size());
    edit.apply(range, values.data());
    if (merges) {
      const Buffer current(values.size());
      Tensor::view(edit.dtype, after, edit.layout).read(range, current.data());
      for (uint64_t at = 0; at < values.size(); at += width) {
        if (std::memcmp(values.data() + at, old.data() + at, width) == 0)
          std::memcpy(values.data() + at, current.data() + at, width);
      }
    }
    write_elements(*after, edit.layout, width, range, values.data());
  }
}

void check_in_copy(const ViewEdit& edit, const Bytes& before, const Bytes& after) {
  for (const Range range : cut({0, edit.layout.count()}, kCopiedElements)) {
    const Buffer values(bytes_of(range.count, edit.dtype));
    const Buffer old(edit.edit->is_repeatable() ? 0 : values.size());
    Tensor::view(edit.dtype, after, edit.layout).read(range, values.data());
    if (!edit.edit->is_repeatable()) Tensor::view(edit.dtype, before, edit.layout).read(range, old.data());
    edit.check_still_holds(range, old.data(), values.data());
  }
}

void measure_in_copy(const ViewEdits& view, const Bytes& before, const Bytes& after) {
  for (const Range range : cut({0, view.layout.count()}, kCopiedElements)) {
    const Buffer old(bytes_of(range.count, view.dtype));
    const Buffer values(old.size());
    Tensor::view(view.dtype, before, view.layout).read(range, old.data());
    Tensor::view(view.dtype, after, view.layout).read(range, values.data());
    view.meter()->add(
        range.first,
        {distance_between(view.dtype, old.data(), values.data(), static_cast<size_t>(range.count)), range.count});
  }
}

/// Applies the edits of tied names in one pass. Each edit adds to the values that the pass found, or a tie would take
/// one LoRA twice.
void apply_together(std::span<const ViewEdit> edits, Range range, std::byte* values) {
  const bool any_adds = !std::ranges::all_of(edits, [](const ViewEdit& edit) { return edit.edit->is_repeatable(); });
  const Buffer before(any_adds ? bytes_of(range.count, edits[0].dtype) : 0);
  if (any_adds) std::memcpy(before.data(), values, before.size());
  for (const ViewEdit& edit : edits) {
    if (!edit.edit->is_repeatable()) std::memcpy(values, before.data(), before.size());
    edit.apply(range, values);
  }
  for (const ViewEdit& edit : edits.first(edits.size() - 1)) edit.check_still_holds(range, before.data(), values);
}

}  // namespace

void ViewEdit::apply(Range range, std::byte* values) const {
  EditTally tally;
  edit->apply(range, values, tally);
  if (outcome == nullptr) return;
  outcome->add(counted ? tally
                       : EditTally{.foreign_chunks = tally.foreign_chunks, .checksum_error = tally.checksum_error});
}

void ViewEdit::check_still_holds(Range range, const std::byte* before, const std::byte* values) const {
  if (outcome == nullptr) return;
  const Buffer again(bytes_of(range.count, dtype));
  std::memcpy(again.data(), edit->is_repeatable() ? values : before, again.size());
  EditTally ignored;
  edit->apply(range, again.data(), ignored);
  EditTally tally;
  tally.conflicts = std::memcmp(again.data(), values, again.size()) != 0 ? 1 : 0;
  outcome->add(tally);
}

bool ViewEdits::needs_present_values() const {
  return !edits.front().edit->overwrites_all() || std::ranges::any_of(edits, [&](const ViewEdit& edit) {
    return edit.pass == edits.front().pass && !edit.edit->is_repeatable();
  });
}

bool ViewEdits::wants_whole_chunks() const {
  return std::ranges::any_of(edits, [](const ViewEdit& edit) { return edit.edit->wants_whole_chunks(); });
}

ChangeMeter* ViewEdits::meter() const {
  const auto metered = std::ranges::find_if(
      edits, [](const ViewEdit& edit) { return edit.counted && edit.outcome != nullptr && edit.outcome->meter; });
  return metered == edits.end() ? nullptr : metered->outcome->meter.get();
}

void ViewEdits::apply(Range range, std::byte* values) const {
  for (auto first = edits.begin(); first != edits.end();) {
    const auto end = std::find_if(first, edits.end(), [&](const ViewEdit& edit) { return edit.pass != first->pass; });
    if (end - first == 1) {
      first->apply(range, values);
    } else {
      apply_together({first, end}, range, values);
    }
    first = end;
  }
}

const ValueReader* ViewEdits::replacement() const { return edits.size() == 1 ? edits[0].edit->replacement() : nullptr; }

void ViewEdits::account_for(Range range, const std::byte* before, const std::byte* after,
                            const CastTally& tally) const {
  if (edits[0].outcome != nullptr && edits[0].counted) edits[0].outcome->add({.cast = tally});
  if (ChangeMeter* own = meter())
    own->add(range.first, {distance_between(dtype, before, after, static_cast<size_t>(range.count)), range.count});
}

bool ViewEdits::has_values_to_compare() const {
  return std::ranges::adjacent_find(edits, {}, &ViewEdit::pass) != edits.end();
}

void ViewEdits::apply_to(StagedTile& staged, Range range) const {
  staged.begin(edits.size(), meter());
  if (has_values_to_compare())
    return staged.make_on_host(needs_present_values(), [&](std::byte* values) { apply(range, values); });
  const auto apply_edit = staged.is_partial() ? &Edit::apply_to_partial : &Edit::apply_to;
  for (const ViewEdit& edit : edits) std::invoke(apply_edit, *edit.edit, staged, range, *edit.outcome);
}

std::vector<Range> ViewEdits::touched(int64_t gap, int64_t longest) const {
  std::vector<Range> all;
  for (const ViewEdit& edit : edits) {
    const auto ranges = edit.edit->touched(gap);
    if (!ranges) return cut({0, layout.count()}, longest);
    all.insert(all.end(), ranges->begin(), ranges->end());
  }
  std::vector<Range> parts;
  for (const Range range : joined(std::move(all), gap))
    std::ranges::copy(cut_at_multiples(range, longest), std::back_inserter(parts));
  return parts;
}

std::vector<ViewEdit> uncounted(std::vector<ViewEdit> edits) {
  for (ViewEdit& edit : edits) edit.outcome = nullptr;
  return edits;
}

std::vector<ViewEdits> group_by_view(std::vector<ViewEdit> edits) {
  std::erase_if(edits, [](const ViewEdit& edit) { return edit.layout.count() == 0; });
  std::ranges::stable_sort(
      edits, {}, [](const ViewEdit& edit) { return std::pair(bytes_of(edit.layout.offset, edit.dtype), edit.pass); });
  std::vector<ViewEdits> views;
  for (ViewEdit& edit : edits) {
    auto view = views.rbegin();
    const auto begins_here = [&] {
      return view != views.rend() && view->begin_byte() == bytes_of(edit.layout.offset, edit.dtype);
    };
    while (begins_here() && (view->dtype != edit.dtype || !view->layout.same_view(edit.layout))) ++view;
    ViewEdits& group = begins_here() ? *view : views.emplace_back(ViewEdits{edit.dtype, edit.layout, {}});
    const auto twin = std::ranges::find_if(group.edits, [&](const ViewEdit& other) {
      return other.pass == edit.pass && (other.edit == edit.edit || other.edit->same_as(*edit.edit));
    });
    if (twin == group.edits.end()) {
      group.edits.push_back(std::move(edit));
    } else if (edit.counted && edit.outcome != nullptr && twin->outcome != edit.outcome) {
      edit.outcome->defer_to(twin->outcome);
    }
  }
  return views;
}

bool may_overlap(const std::vector<ViewEdits>& views) {
  uint64_t covered = 0;
  for (const ViewEdits& view : views) {
    if (view.begin_byte() < covered || view.layout.may_overlap_itself()) return true;
    covered = view.end_byte();
  }
  return false;
}

Bytes edit_in_copy(const Bytes& base, const std::vector<ViewEdits>& views) {
  std::map<size_t, std::vector<const ViewEdit*>> passes;
  for (const ViewEdits& view : views) {
    for (const ViewEdit& edit : view.edits) passes[edit.pass].push_back(&edit);
  }
  const std::shared_ptr<WritableBytes> storage = scratch_copy(*base);
  for (const auto& [pass, edits] : passes) {
    const bool may_disagree = edits.size() > 1 || edits[0]->layout.may_overlap_itself();
    const Bytes before = may_disagree ? scratch_copy(*storage) : storage;
    for (const ViewEdit* edit : edits) apply_in_copy(*edit, before, storage);
    if (!may_disagree) continue;
    for (const ViewEdit* edit : edits) check_in_copy(*edit, before, storage);
  }
  for (const ViewEdits& view : views) {
    if (view.meter() != nullptr) measure_in_copy(view, base, storage);
  }
  return storage;
}

}  // namespace pt2kit
