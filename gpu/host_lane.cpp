#include "gpu/host_lane.h"

#include "formats/numeric/cast.h"

namespace pt2kit {

namespace {

/// Each word is a miss in the cache, so the later ones are asked for early.
void move_listed_words(const Move& move, Direction direction) {
  constexpr uint32_t kAhead = 32;
  with_word(move.word_bytes, [&]<typename Word>(Word) {
    Word* const packed = reinterpret_cast<Word*>(move.packed);
    Word* const first = reinterpret_cast<Word*>(move.base) + move.places.origin;
    const uint32_t* const ids = move.places.ids;
    for (uint32_t i = 0, count = move.count; i < count; ++i) {
      __builtin_prefetch(first + ids[std::min(i + kAhead, count - 1)]);
      direction == Direction::scatter ? first[ids[i]] = packed[i] : packed[i] = first[ids[i]];
    }
  });
}

}  // namespace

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
  if (move.view.axes != 0) return move.run(direction, {0, 1});
  if (move.is_list_of_words()) return move_listed_words(move, direction);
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
