#include "lib/edit/draft.h"

#include "formats/io/buffer.h"
#include "formats/support/fail.h"

namespace pt2kit {

Draft::Draft(DraftSet& set, const DeviceView& live, const Box* box, Range range, ChecksumUpdate& checksum)
    : set_(set),
      lane_(set.space_.lane()),
      dtype_(live.dtype),
      components_(components_in(dtype_)),
      box_(box),
      range_(range),
      held_(box != nullptr ? box->indices_in(range) : range),
      checksum_(checksum),
      live_(live.move(held_)) {}

Move Draft::in_values(const List& list) const {
  return {.packed = list.packed,
          .count = static_cast<uint32_t>(list.count),
          .word_bytes = live_.word_bytes,
          .base = values_,
          .places = list.places};
}

Move Draft::in_live(const List& list) const {
  Move move = in_values(list);
  move.base = live_.base;
  move.places.origin += live_.places.origin;
  move.view = live_.view;
  return move;
}

std::byte* Draft::room() {
  if (values_ != nullptr) return values_;
  values_are_staged_ = is_whole_;
  return values_ = is_whole_ ? set_.staging_.reserve(tile_bytes()) : lane_->scratch();
}

std::byte* Draft::values() {
  if (values_ != nullptr) return values_;
  lane_->move(in_live(whole(room())), Direction::gather);
  for (const List& list : lists_) lane_->move(in_values(list), Direction::scatter);
  return values_;
}

void Draft::make_on_host(bool needs_present_values, const Lane::Producer& make) {
  is_whole_ = true;
  if (!needs_present_values && !is_partial()) return lane_->write(room(), tile_bytes(), make);
  const Buffer tile(tile_bytes());
  if (needs_present_values) lane_->read(values(), tile.span());
  if (is_partial()) {
    const Buffer all(bytes_of(range_.count, dtype_));
    std::ranges::fill(all.span(), std::byte{0});
    if (needs_present_values) box_->scatter(range_, size_of(dtype_), tile.data(), all.data());
    make(all.data());
    box_->gather(range_, size_of(dtype_), all.data(), tile.data());
  } else {
    make(tile.data());
  }
  lane_->upload(room(), tile.span());
}

void Draft::replace(const Tensor& source, const Lane::Report<CastTally>& report) {
  is_whole_ = true;
  lane_->write_cast(room(), source, range_, dtype_, report);
}

void Draft::expect_lists() {
  if (lists_.empty()) return;
  may_lists_meet_ = true;
  values();
}

void Draft::scatter(std::span<const int64_t> ids, int64_t run_length, int64_t tile_start, int64_t count,
                    const Lane::Producer& produce) {
  expect_lists();
  const int64_t origin = ids.front() * run_length - tile_start;
  const int64_t skipped = std::max<int64_t>(-origin, 0);
  std::vector<uint32_t> from_first;
  for (const int64_t id : ids) from_first.push_back(static_cast<uint32_t>(id - ids.front()));

  std::byte* staged_ids = set_.staging_.reserve(std::span(from_first).size_bytes());
  lane_->upload(staged_ids, std::as_bytes(std::span(from_first)));
  const List list{set_.staging_.reserve(bytes_of(count, dtype_)), count * components_,
                  Places{.origin = origin * components_,
                         .ids = reinterpret_cast<const uint32_t*>(staged_ids),
                         .run_length = run_length * components_,
                         .skipped = skipped * components_}};
  lane_->write(list.packed, bytes_of(count, dtype_), produce);
  if (values_ != nullptr) lane_->move(in_values(list), Direction::scatter);
  lists_.push_back(list);
}

// In the end the new values take the place of the steps, so steps that make lists go straight to staging.
std::byte* Draft::send_steps(const StepBlock& block) {
  const auto fill = [&](std::byte* out) { block.write(out); };
  if (is_whole_) return lane_->lend(block.size(), fill);
  if (block.size() == 0) return nullptr;
  std::byte* steps = set_.staging_.reserve(block.size());
  lane_->write(steps, block.size(), fill);
  for (const StepBlock::Run& run : block.runs_at(steps)) lists_.push_back({run.steps, run.count, run.places});
  return steps;
}

void Draft::take_checked_steps(std::span<const TileChunk> chunks, const Lane::Report<StepTally>& report) {
  const StepBlock block(component_of(dtype_), chunks);
  // Past this, lists save little room, and scattering them takes longer than copying the tile.
  step_list_bytes_ += block.size();
  if (step_list_bytes_ > tile_bytes() / 2) is_whole_ = true;
  expect_lists();
  const bool only_checks_live = block.size() == 0 && values_ == nullptr && live_.view.axes == 0;
  std::byte* tile = only_checks_live ? live_.address_of(0) : values();
  lane_->take_steps(component_of(dtype_), block.chunks_at(send_steps(block), tile), report);
}

void Draft::take_steps(std::span<const TileChunk> chunks, const Lane::Report<StepTally>& report) {
  const StepBlock block(component_of(dtype_), chunks);
  if (block.size() == 0) return;
  expect_lists();
  for (const StepBlock::Run& run : block.runs_at(send_steps(block))) {
    const List list{run.steps, run.count, run.places};
    if (values_ == nullptr) {
      lane_->step_words(component_of(dtype_), in_live(list), (range_.first - held_.first) * components_, report);
    } else {
      lane_->step_words(component_of(dtype_), in_values(list), range_.first * components_, report);
      lane_->move(in_values(list), Direction::scatter);
    }
  }
}

const float* Draft::upload_floats(const Tensor& tensor, Range range) {
  std::byte* floats = set_.staging_.reserve(bytes_of(range.count, DType::float32));
  lane_->write_cast(floats, tensor, range, DType::float32, [](const CastTally& /*widening*/) {});
  return reinterpret_cast<const float*>(floats);
}

const float* Draft::shared_floats(const Tensor& tensor) {
  std::unique_lock finding(set_.mutex_);
  DraftSet::SharedFloats& shared = set_.shared_floats_[&tensor];
  finding.unlock();
  const std::lock_guard lock(shared.uploading);
  if (shared.values != nullptr) return shared.values;
  const float* floats = upload_floats(tensor, {0, tensor.count()});
  lane_->wait();  // Other lanes will read them.
  return shared.values = floats;
}

void Draft::add_product(const Tensor& left, const Tensor& right, float scale, const Lane::Report<MergeTally>& report) {
  is_whole_ = true;
  LowRankMerge merge = low_rank_merge(right, scale, range_);
  merge.right = shared_floats(right);
  merge.left = upload_floats(left, left_factors(merge, range_));
  merge.values = values();
  lane_->merge(dtype_, merge, report);
}

void Draft::measure(ChangeMeter& meter, bool may_edits_meet) {
  meter_ = &meter;
  if (!may_edits_meet) return;
  is_whole_ = true;  // A place in two lists would count twice.
  values();
}

// The lists have their new values by now, so the scratch is free for the old ones.
void Draft::measure_lists() {
  int64_t place = range_.first;
  for (const List& list : lists_) {
    const Move old = in_live({lane_->scratch(), list.count, list.places});
    const bool is_in_order = is_whole_ && live_.view.axes == 0;
    if (!is_in_order) lane_->move(old, Direction::gather);
    lane_->measure(component_of(dtype_), is_in_order ? old.address_of(0) : old.packed, list.packed, old.count,
                   [meter = meter_, box = box_, at = place++, elements = list.count / components_](
                       const Distance& distance) { meter->add(at, {distance, elements}, box); });
  }
}

void Draft::update_checksum() {
  const auto add = [&checksum = checksum_](const MemoryChecksum& part) { checksum.sum += part.sum; };
  if (may_lists_meet_ && !is_whole_) return lane_->checksum(in_live(whole(values_)), checksum_.summed(), add);
  for (const List& list : lists_) lane_->checksum(in_live(list), checksum_.summed(), add);
}

void Draft::finish() {
  if (is_whole_) lists_ = {whole(values_are_staged_ ? values_ : set_.staging_.reserve(tile_bytes()))};
  std::vector<Move> writes;
  for (const List& list : lists_) {
    if (values_ != nullptr && list.packed != values_) lane_->move(in_values(list), Direction::gather);
    writes.push_back(in_live(list));
  }
  update_checksum();
  if (meter_ != nullptr) measure_lists();
  if (writes.empty()) return;
  const std::lock_guard lock(set_.mutex_);
  for (const Move& move : writes) set_.bytes_to_write_ += move.bytes();
  set_.writes_.push_back(std::move(writes));
}

}  // namespace pt2kit
