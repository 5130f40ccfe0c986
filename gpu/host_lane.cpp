#include "gpu/host_lane.h"

#include "formats/numeric/cast.h"

namespace pt2kit {

std::byte* HostLane::scratch() { return scratch_ ? scratch_->data() : scratch_.emplace(kLargestTile).data(); }

std::byte* HostLane::lend(size_t size, const Producer& produce) {
  std::byte* input = lent_.emplace(size).data();
  produce(input);
  return input;
}

void HostLane::write_cast(std::byte* to, const Tensor& source, Range range, DType dtype,
                          const Report<CastTally>& report) {
  CastTally tally;
  read_as(source, range, dtype, to, tally);
  report(tally);
}

void HostLane::move(const Move& move, Direction direction) {
  const Places& places = move.places;
  if (move.view.axes != 0 || move.is_list_of_words()) return move.run(direction, {0, 1});
  for (uint32_t at = 0; at < move.count;) {
    const int64_t rest_of_run = places.run_length - (places.skipped + at) % places.run_length;
    const auto count =
        places.ids == nullptr ? move.count : static_cast<uint32_t>(std::min<int64_t>(rest_of_run, move.count - at));
    std::byte* packed = move.packed + size_t{at} * move.word_bytes;
    std::byte* place = move.address_of(at);
    const bool scatters = direction == Direction::scatter;
    std::memcpy(scatters ? place : packed, scatters ? packed : place, size_t{count} * move.word_bytes);
    at += count;
  }
}

void HostLane::take_steps(DType word, std::span<const ChunkSteps> chunks, const Report<StepTally>& report) {
  StepTally tally;
  for (const ChunkSteps& chunk : chunks) pt2kit::take_steps(word, chunk, tally);
  report(tally);
}

void HostLane::merge(DType dtype, const LowRankMerge& merge, const Report<MergeTally>& report) {
  MergeTally tally;
  merge_low_rank(dtype, merge, nullptr, tally);
  report(tally);
}

void HostLane::measure(DType word, const std::byte* before, const std::byte* after, uint32_t count,
                       const Report<Distance>& report) {
  report(distance_between(word, before, after, count));
}

}  // namespace pt2kit
