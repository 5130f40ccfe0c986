#include "lib/edit/staged_tile.h"

#include "formats/io/buffer.h"
#include "formats/support/fail.h"

namespace pt2kit {

StagedTile::StagedTile(StagedTiles& set, const DeviceView& live, const Box* box, Range range, ChecksumUpdate& checksum)
    : set_(set),
      stream_(set.space_.stream()),
      dtype_(live.dtype),
      components_(components_in(dtype_)),
      box_(box),
      range_(range),
      held_(box != nullptr ? box->indices_in(range) : range),
      checksum_(checksum),
      live_(live.move(held_)) {}

Move StagedTile::in_values(const List& list) const {
  return {.packed = list.packed,
          .count = static_cast<uint32_t>(list.count),
          .word_bytes = live_.word_bytes,
          .base = values_,
          .positions = list.positions};
}

Move StagedTile::in_live(const List& list) const {
  Move move = in_values(list);
  move.base = live_.base;
  move.positions.origin += live_.positions.origin;
  move.view = live_.view;
  return move;
}

std::byte* StagedTile::room() {
  if (values_ != nullptr) return values_;
  values_are_staged_ = is_whole_;
  return values_ = is_whole_ ? set_.staging_.reserve(tile_bytes()) : stream_->scratch();
}

std::byte* StagedTile::values() {
  if (values_ != nullptr) return values_;
  stream_->move(in_live(whole(room())), Direction::gather);
  for (const List& list : lists_) stream_->move(in_values(list), Direction::scatter);
  return values_;
}

void StagedTile::make_on_host(bool needs_present_values, const Stream::Producer& make) {
  is_whole_ = true;
  if (!needs_present_values && !is_partial()) return stream_->write(room(), tile_bytes(), make);
  const Buffer tile(tile_bytes());
  if (needs_present_values) stream_->read(values(), tile.span());
  if (is_partial()) {
    const Buffer all(bytes_of(range_.count, dtype_));
    std::ranges::fill(all.span(), std::byte{0});
    if (needs_present_values) box_->scatter(range_, size_of(dtype_), tile.data(), all.data());
    make(all.data());
    box_->gather(range_, size_of(dtype_), all.data(), tile.data());
  } else {
    make(tile.data());
  }
  stream_->upload(room(), tile.span());
}

void StagedTile::replace(const Tensor& source, const Stream::Report<CastTally>& report) {
  is_whole_ = true;
  stream_->write_cast(room(), source, range_, dtype_, report);
}

void StagedTile::expect_lists() {
  if (lists_.empty()) return;
  may_lists_meet_ = true;
  values();
}

void StagedTile::scatter(std::span<const int64_t> ids, int64_t run_length, int64_t tile_start, int64_t count,
                         const Stream::Producer& produce) {
  expect_lists();
  const int64_t origin = ids.front() * run_length - tile_start;
  const int64_t skipped = std::max<int64_t>(-origin, 0);
  std::vector<uint32_t> from_first;
  for (const int64_t id : ids) from_first.push_back(static_cast<uint32_t>(id - ids.front()));

  std::byte* staged_ids = set_.staging_.reserve(std::span(from_first).size_bytes());
  stream_->upload(staged_ids, std::as_bytes(std::span(from_first)));
  const List list{set_.staging_.reserve(bytes_of(count, dtype_)), count * components_,
                  Positions{.origin = origin * components_,
                            .ids = reinterpret_cast<const uint32_t*>(staged_ids),
                            .run_length = run_length * components_,
                            .skipped = skipped * components_}};
  stream_->write(list.packed, bytes_of(count, dtype_), produce);
  if (values_ != nullptr) stream_->move(in_values(list), Direction::scatter);
  lists_.push_back(list);
}

// In the end the new values overwrite the steps, so steps that make lists go straight to staging.
std::byte* StagedTile::send_steps(const StepBlock& block) {
  const auto fill = [&](std::byte* out) { block.write(out); };
  if (is_whole_) return stream_->lend(block.size(), fill);
  if (block.size() == 0) return nullptr;
  std::byte* steps = set_.staging_.reserve(block.size());
  stream_->write(steps, block.size(), fill);
  for (const StepBlock::Run& run : block.runs_at(steps)) lists_.push_back({run.steps, run.count, run.positions});
  return steps;
}

void StagedTile::take_checked_steps(std::span<const TileChunk> chunks, const Stream::Report<StepTally>& report) {
  const StepBlock block(component_of(dtype_), chunks);
  // Once the steps of several edits take half of the tile's size, lists save little room, and scattering them takes
  // longer than copying the tile.
  step_list_bytes_ += block.size();
  if (step_list_bytes_ > tile_bytes() / 2 && !has_one_edit_) is_whole_ = true;
  expect_lists();
  // A row-major tile is checked where it lies, and needs no copy.
  std::byte* const tile = values_ == nullptr && !is_whole_ && live_.view.axes == 0 ? live_.address_of(0) : values();
  std::byte* const steps = send_steps(block);
  stream_->take_steps(component_of(dtype_), block.chunks_at(steps, tile), report);
  if (values_ == nullptr) return;
  for (const StepBlock::Run& run : block.runs_at(steps))
    stream_->move(in_values({run.steps, run.count, run.positions}), Direction::scatter);
}

void StagedTile::take_steps(std::span<const TileChunk> chunks, const Stream::Report<StepTally>& report) {
  const StepBlock block(component_of(dtype_), chunks);
  if (block.size() == 0) return;
  expect_lists();
  const size_t first_list = lists_.size();
  std::byte* const steps = send_steps(block);
  if (values_ == nullptr) {
    for (List& list : std::span(lists_).subspan(first_list)) step_in_live(list, report);
    return;
  }
  for (const StepBlock::Run& run : block.runs_at(steps)) {
    const Move move = in_values({run.steps, run.count, run.positions});
    stream_->step_words(component_of(dtype_), move, range_.first * components_, report);
    stream_->move(move, Direction::scatter);
  }
}

// If no later edit can override the list, its change of the memory checksum comes from the same reads as its words.
void StagedTile::step_in_live(List& list, const Stream::Report<StepTally>& report) {
  list.is_summed = has_one_edit_ && list.positions.ids != nullptr;
  stream_->step_words(component_of(dtype_), in_live(list), (range_.first - held_.first) * components_,
                      [report, sum = list.is_summed ? &checksum_.sum : nullptr](const StepTally& tally) {
                        if (sum != nullptr) *sum += tally.memory_change;
                        report(tally);
                      });
}

const float* StagedTile::upload_floats(const Tensor& tensor, Range range) {
  std::byte* floats = set_.staging_.reserve(bytes_of(range.count, DType::float32));
  stream_->write_cast(floats, tensor, range, DType::float32, [](const CastTally& /*widening*/) {});
  return reinterpret_cast<const float*>(floats);
}

const float* StagedTile::shared_floats(const Tensor& tensor) {
  std::unique_lock finding(set_.mutex_);
  StagedTiles::SharedFloats& shared = set_.shared_floats_[&tensor];
  finding.unlock();
  const std::lock_guard lock(shared.uploading);
  if (shared.values != nullptr) return shared.values;
  const float* floats = upload_floats(tensor, {0, tensor.count()});
  stream_->wait();  // Other streams will read the floats.
  return shared.values = floats;
}

void StagedTile::add_product(const Tensor& left, const Tensor& right, float scale,
                             const Stream::Report<MergeTally>& report) {
  is_whole_ = true;
  LowRankMerge merge = low_rank_merge(right, scale, range_);
  merge.right = shared_floats(right);
  merge.left = upload_floats(left, left_factors(merge, range_));
  merge.values = values();
  stream_->merge(dtype_, merge, report);
}

void StagedTile::begin(size_t edit_count, ChangeMeter* meter) {
  has_one_edit_ = edit_count == 1;
  meter_ = meter;
  if (meter == nullptr || has_one_edit_) return;
  is_whole_ = true;  // A position in two lists would count twice.
  values();
}

void StagedTile::measure_lists() {
  int64_t position = range_.first;
  for (const List& list : lists_) {
    stream_->measure(component_of(dtype_), in_live(list),
                     [meter = meter_, box = box_, at = position++, elements = list.count / components_](
                         const Distance& distance) { meter->add(at, {distance, elements}, box); });
  }
}

std::vector<ComparedChunk> StagedTile::compare_with_live() {
  const std::byte* present = live_.address_of(0);
  if (live_.view.axes != 0) {
    const Move in_order = in_live(whole(set_.staging_.reserve(tile_bytes())));
    stream_->move(in_order, Direction::gather);
    present = in_order.packed;
  }
  return stream_->compare(dtype_, values(), present, held_.count, set_.staging_.reserve(tile_bytes()));
}

void StagedTile::update_checksum() {
  const auto add = [&checksum = checksum_](const MemoryChecksum& part) { checksum.sum += part.sum; };
  if (may_lists_meet_ && !is_whole_) return stream_->checksum(in_live(whole(values_)), checksum_.summed(), add);
  for (const List& list : lists_) {
    if (!list.is_summed) stream_->checksum(in_live(list), checksum_.summed(), add);
  }
}

void StagedTile::finish() {
  if (is_whole_) lists_ = {whole(values_are_staged_ ? values_ : set_.staging_.reserve(tile_bytes()))};
  std::vector<Move> writes;
  for (const List& list : lists_) {
    if (values_ != nullptr && list.packed != values_) stream_->move(in_values(list), Direction::gather);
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
