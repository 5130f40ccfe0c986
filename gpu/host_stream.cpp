#include "gpu/host_stream.h"

#include "formats/numeric/cast.h"
#include "formats/packed/chunk_difference.h"
#include "gpu/kernels/steps.h"

namespace pt2kit {

namespace {

/// Each listed word is a miss in the cache, so the word this far ahead is prefetched.
constexpr uint32_t kAhead = 48;

void move_listed_words(const Move& move, Direction direction) {
  with_word(move.word_bytes, [&]<typename Word>(Word) {
    Word* const packed = reinterpret_cast<Word*>(move.packed);
    Word* const first = reinterpret_cast<Word*>(move.base);
    const int64_t origin = move.positions.origin;
    const uint32_t* const ids = move.positions.ids;
    for (uint32_t i = 0, count = move.count; i < count; ++i) {
      __builtin_prefetch(first + (origin + ids[std::min(i + kAhead, count - 1)]));
      if (direction == Direction::scatter) {
        first[origin + ids[i]] = packed[i];
      } else {
        packed[i] = first[origin + ids[i]];
      }
    }
  });
}

/// Packed words whose positions lie an equal distance apart.
struct PositionRun {
  uint32_t first = 0;
  uint32_t count = 0;
  std::byte* address = nullptr;
  int64_t stride_bytes = 0;
};

template <typename Visit>
void for_each_run(const Move& move, const Visit& visit) {
  const Positions& positions = move.positions;
  const StridedView& view = move.view;
  for (uint32_t at = 0; at < move.count;) {
    int64_t count = move.count - at;
    if (positions.ids != nullptr)
      count = std::min(count, positions.run_length - (positions.skipped + at) % positions.run_length);
    if (view.axes != 0)
      count = std::min(count, view.sizes[view.axes - 1] - positions.position_of(at) % view.sizes[view.axes - 1]);
    const int64_t stride = view.axes == 0 ? 1 : view.strides[view.axes - 1];
    visit(PositionRun{at, static_cast<uint32_t>(count), move.address_of(at), stride * move.word_bytes});
    at += static_cast<uint32_t>(count);
  }
}

void move_run(const Move& move, Direction direction, const PositionRun& run) {
  with_word(move.word_bytes, [&]<typename Word>(Word) {
    std::byte* const packed = move.packed + run.first * sizeof(Word);
    const auto copy = [direction](std::byte* own, std::byte* position, size_t size) {
      std::memcpy(direction == Direction::scatter ? position : own, direction == Direction::scatter ? own : position,
                  size);
    };
    if (run.stride_bytes == sizeof(Word)) return copy(packed, run.address, run.count * sizeof(Word));
    for (uint32_t i = 0; i < run.count; ++i)
      copy(packed + i * sizeof(Word), run.address + i * run.stride_bytes, sizeof(Word));
  });
}

uint64_t checksum_of_listed_words(const ChecksumKernel kernel) {
  return with_word(kernel.move.word_bytes, [&]<typename Word>(Word) {
    const std::byte* const first = kernel.move.base + kernel.move.positions.origin * int64_t{sizeof(Word)};
    uint64_t sum = 0;
    const uint32_t* const ids = kernel.move.positions.ids;
    for (uint32_t i = 0, count = kernel.move.count; i < count; ++i) {
      __builtin_prefetch(first + ids[std::min(i + kAhead, count - 1)] * sizeof(Word));
      sum += kernel.term<Word>(i, first + ids[i] * sizeof(Word));
    }
    return sum;
  });
}

uint64_t checksum_of_run(const ChecksumKernel& kernel, const PositionRun& run) {
  const Move& move = kernel.move;
  if (run.stride_bytes != move.word_bytes) {
    return with_word(move.word_bytes, [&]<typename Word>(Word) {
      uint64_t sum = 0;
      for (uint32_t i = 0; i < run.count; ++i)
        sum += kernel.term<Word>(run.first + i, run.address + i * run.stride_bytes);
      return sum;
    });
  }
  const size_t size = size_t{run.count} * move.word_bytes;
  const uint64_t present = kernel.summed == Summed::packed ? 0 : memory_checksum(run.address, run.address, size);
  if (kernel.summed == Summed::present) return present;
  return memory_checksum(run.address, move.packed + size_t{run.first} * move.word_bytes, size) - present;
}

}  // namespace

std::byte* HostStream::scratch() { return scratch_ ? scratch_->data() : scratch_.emplace(kLargestTile).data(); }

std::byte* HostStream::lend(size_t size, const Producer& produce) {
  std::byte* input = lent_.emplace(size).data();
  produce(input);
  return input;
}

void HostStream::write_cast(std::byte* to, const Tensor& source, Range range, DType dtype,
                            const Report<CastTally>& report) {
  CastTally tally;
  read_as(source, range, dtype, to, tally);
  report(tally);
}

void HostStream::move(const Move& move, Direction direction) {
  if (move.is_list_of_words() && move.view.axes == 0) return move_listed_words(move, direction);
  for_each_run(move, [&](const PositionRun& run) { move_run(move, direction, run); });
}

void HostStream::take_steps(DType word, std::span<const ChunkSteps> chunks, const Report<StepTally>& report) {
  StepTally tally;
  for (ChunkSteps chunk : chunks) {
    const Buffer copy(chunk.step_count > 0 ? bytes_of(chunk.word_count, word) : 0);
    if (copy.size() > 0) chunk.values = static_cast<std::byte*>(std::memcpy(copy.data(), chunk.values, copy.size()));
    pt2kit::take_steps(word, chunk, tally);
    const Positions listed{.origin = -int64_t{chunk.first_position}, .ids = chunk.positions};
    move({.packed = chunk.words,
          .count = chunk.step_count,
          .word_bytes = static_cast<uint32_t>(size_of(word)),
          .base = chunk.values,
          .positions = chunk.positions != nullptr ? listed : Positions()},
         Direction::gather);
  }
  report(tally);
}

void HostStream::step_words(DType word, const Move& steps, int64_t position_shift, const Report<StepTally>& report) {
  StepTally tally;
  if (steps.view.axes == 0) {
    turn_steps_into_words(word,
                          {.values = steps.base + bytes_of(steps.positions.origin, word),
                           .positions = steps.positions.ids,
                           .steps = steps.packed,
                           .count = steps.count,
                           .first_position = steps.positions.origin + position_shift},
                          tally);
  } else {
    ListedStepsKernel{steps, position_shift, info(word).format, nullptr}.step_words({0, 1}, tally);
  }
  report(tally);
}

void HostStream::checksum(const Move& move, Summed summed, const Report<MemoryChecksum>& report) {
  const ChecksumKernel kernel{move, summed, nullptr};
  if (move.is_list_of_words() && move.view.axes == 0) return report({checksum_of_listed_words(kernel)});
  MemoryChecksum total;
  for_each_run(move, [&](const PositionRun& run) { total.sum += checksum_of_run(kernel, run); });
  report(total);
}

void HostStream::merge(DType dtype, const LowRankMerge& merge, const Report<MergeTally>& report) {
  MergeTally tally;
  merge_low_rank(dtype, merge, nullptr, tally);
  report(tally);
}

void HostStream::measure(DType word, const Move& move, const Report<Distance>& report) {
  const bool is_in_order = move.positions.ids == nullptr && move.view.axes == 0;
  const Buffer gathered(is_in_order ? 0 : move.bytes());
  Move old = move;
  old.packed = is_in_order ? move.address_of(0) : gathered.data();
  if (!is_in_order) HostStream::move(old, Direction::gather);
  report(distance_between(word, old.packed, move.packed != nullptr ? move.packed : old.packed, move.count));
}

std::vector<ComparedChunk> HostStream::compare(DType dtype, const std::byte* before, const std::byte* after,
                                               int64_t count, std::byte* /*room*/) {
  std::vector<ComparedChunk> chunks;
  for (const Range chunk : cut({0, count}, kChunkElements)) {
    const size_t offset = bytes_of(chunk.first, dtype);
    const size_t size = bytes_of(chunk.count, dtype);
    ChunkDifference difference(dtype, chunk);
    difference.add(chunk, before + offset, after + offset);
    chunks.push_back({hash_of({before + offset, size}), hash_of({after + offset, size}), difference.listed()});
  }
  return chunks;
}

}  // namespace pt2kit
