#include "lib/edit/scatter_edit.h"

#include <algorithm>
#include <numeric>

#include "formats/io/buffer.h"
#include "formats/numeric/cast.h"
#include "formats/support/fail.h"
#include "lib/edit/staged_tile.h"

namespace pt2kit {

ScatterEdit::ScatterEdit(const Tensor& ids, int64_t id_limit, int64_t run_length, ValueReader values)
    : run_length_(run_length), values_(std::move(values)) {
  if (ids.count() > id_limit)
    refuse("{} ids are given for {} places, so some repeat or are out of range", ids.count(), id_limit);
  ids_.resize(static_cast<size_t>(ids.count()));
  CastTally exact;
  read_as(ids, {0, ids.count()}, DType::int64, reinterpret_cast<std::byte*>(ids_.data()), exact);
  if (!std::ranges::is_sorted(ids_)) {
    positions_.resize(ids_.size());
    std::iota(positions_.begin(), positions_.end(), 0);
    std::ranges::sort(positions_, {}, [&](int64_t position) { return ids_[static_cast<size_t>(position)]; });
    std::ranges::sort(ids_);
  }
  if (!ids_.empty() && (ids_.front() < 0 || ids_.back() >= id_limit)) {
    refuse("the id {} is out of range: expected 0 to {}", ids_.front() < 0 ? ids_.front() : ids_.back(), id_limit - 1);
  }
  if (const auto twice = std::ranges::adjacent_find(ids_); twice != ids_.end()) refuse("the id {} repeats", *twice);
  if (values_.source.device_bytes() != nullptr) bring_values_to_host();
}

// Each read from a GPU costs a wait, and the edit reads its values run by run.
void ScatterEdit::bring_values_to_host() {
  std::string values(bytes_of(values_.source.count(), values_.dtype), '\0');
  values_.read({0, values_.source.count()}, as_writable(values).data(), tally_before_runs_);
  // Every run counts the NaNs and infinities of the values that it writes.
  CastTally& cast = tally_before_runs_.cast;
  cast.nan = cast.infinite = cast.positive_infinite = 0;
  values_.source = Tensor::view(values_.dtype, memory_bytes(values_.source.pieces[0].bytes->name(), std::move(values)),
                                Layout::row_major(values_.source.shape));
}

std::span<const int64_t> ScatterEdit::ids_within(Range range) const {
  return {std::ranges::lower_bound(ids_, range.first / run_length_),
          std::ranges::lower_bound(ids_, divide_up(range.end(), run_length_))};
}

Range ScatterEdit::values_within(Range range) const {
  const std::span<const int64_t> ids = ids_within(range);
  // The range may begin and end inside a run.
  const int64_t skipped = std::max<int64_t>(range.first - ids.front() * run_length_, 0);
  const int64_t cut_off = std::max<int64_t>((ids.back() + 1) * run_length_ - range.end(), 0);
  return {(ids.data() - ids_.data()) * run_length_ + skipped, std::ssize(ids) * run_length_ - skipped - cut_off};
}

void ScatterEdit::read_sorted(Range range, std::byte* out, EditTally& tally) const {
  if (positions_.empty()) return values_.read(range, out, tally);
  for (int64_t run = range.first / run_length_; run * run_length_ < range.end(); ++run) {
    const Range part = intersect(range, {run * run_length_, run_length_});
    const int64_t source = (positions_[static_cast<size_t>(run)] - run) * run_length_ + part.first;
    values_.read({source, part.count}, out + bytes_of(part.first - range.first, values_.dtype), tally);
  }
}

void ScatterEdit::apply(Range range, std::byte* values, EditTally& tally) const {
  const std::span<const int64_t> ids = ids_within(range);
  if (ids.empty()) return;
  const Range given = values_within(range);
  const Buffer packed(bytes_of(given.count, values_.dtype));
  read_sorted(given, packed.data(), tally);
  const std::byte* next = packed.data();
  for (const int64_t id : ids) {
    const Range part = intersect(range, {id * run_length_, run_length_});
    std::memcpy(values + bytes_of(part.first - range.first, values_.dtype), next, bytes_of(part.count, values_.dtype));
    next += bytes_of(part.count, values_.dtype);
  }
}

void ScatterEdit::apply_to(StagedTile& staged, Range range, Outcome& outcome) const {
  const std::span<const int64_t> ids = ids_within(range);
  if (ids.empty()) return;
  const Range given = values_within(range);
  EditTally tally;
  staged.scatter(ids, run_length_, range.first, given.count, [&](std::byte* out) { read_sorted(given, out, tally); });
  outcome.add(tally);
}

void ScatterEdit::apply_to_partial(StagedTile& staged, Range range, Outcome& outcome) const {
  const std::span<const int64_t> ids = ids_within(range);
  if (ids.empty()) return;
  const Range given = values_within(range);
  const Buffer values(bytes_of(given.count, values_.dtype));
  const Buffer held_values(values.size());
  EditTally tally;
  read_sorted(given, values.data(), tally);
  outcome.add(tally);

  const Box& box = *staged.box();
  std::vector<int64_t> indices;
  const std::byte* next = values.data();
  for (const int64_t id : ids) {
    const Range part = intersect(range, {id * run_length_, run_length_});
    box.gather(part, size_of(values_.dtype), next, held_values.data() + bytes_of(std::ssize(indices), values_.dtype));
    const Range held = box.indices_in(part);
    for (int64_t index = held.first; index < held.end(); ++index) indices.push_back(index);
    next += bytes_of(part.count, values_.dtype);
  }
  if (indices.empty()) return;
  staged.scatter(indices, 1, box.indices_in(range).first, std::ssize(indices), [&](std::byte* out) {
    std::memcpy(out, held_values.data(), bytes_of(std::ssize(indices), values_.dtype));
  });
}

std::optional<std::vector<Range>> ScatterEdit::touched(int64_t gap) const {
  std::vector<Range> ranges;
  for (const int64_t id : ids_) {
    if (ranges.empty() || id * run_length_ > ranges.back().end() + gap) ranges.push_back({id * run_length_, 0});
    ranges.back().count = (id + 1) * run_length_ - ranges.back().first;
  }
  return ranges;
}

}  // namespace pt2kit
