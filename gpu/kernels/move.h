#pragma once

#include "gpu/kernels/block.h"

// NOLINTBEGIN(modernize-avoid-c-arrays): std::array is not usable in device code.
namespace pt2kit {

/// Row-major positions in a view: one run from `origin`, or runs of `run_length` that `ids` count from there.
struct Positions {
  int64_t origin = 0;
  const uint32_t* ids = nullptr;
  int64_t run_length = 1;
  int64_t skipped = 0;  // The words that are left out at the start of the first run.

  PT2KIT_HOST_DEVICE int64_t position_of(uint32_t index) const {
    if (ids == nullptr) return origin + index;
    const int64_t counted = skipped + index;
    return origin + ids[counted / run_length] * run_length + counted % run_length;
  }
};

enum class Direction : uint8_t { scatter, gather };

/// Packed words and their positions in a view. A scatter writes the positions, and a gather reads them.
struct Move {
  std::byte* packed = nullptr;
  uint32_t count = 0;
  uint32_t word_bytes = 1;
  std::byte* base = nullptr;
  Positions positions = {};
  StridedView view = {};

  PT2KIT_HOST_DEVICE uint64_t bytes() const { return uint64_t{count} * word_bytes; }
  PT2KIT_HOST_DEVICE std::byte* address_of(uint32_t index) const {
    return base + view.offset_of(positions.position_of(index)) * word_bytes;
  }
  PT2KIT_HOST_DEVICE bool is_list_of_words() const { return positions.ids != nullptr && positions.run_length == 1; }

  /// How many accesses keep a thread's share of the memory's bandwidth busy.
  static constexpr uint32_t kInFlight = 4;
  /// The number of threads that the move can keep busy.
  uint64_t work() const { return (is_list_of_words() || view.axes != 0 ? count : bytes() / kAccessBytes) / kInFlight; }

  PT2KIT_HOST_DEVICE void run(Direction direction, ThreadPosition thread) const {
    const uint32_t done = move_groups(direction, thread);
    with_word(word_bytes, [&](auto word) {
      using T = decltype(word);
      T* const words = reinterpret_cast<T*>(packed) + done;
      if (is_list_of_words() && view.axes == 0) {
        T* const first = reinterpret_cast<T*>(base) + positions.origin;
        const uint32_t* const ids = positions.ids;
        copy<kInFlight>(direction, thread, words, count, [=](uint32_t i) { return first + ids[i]; });
      } else {
        copy<1>(direction, thread, words, count - done,
                [&](uint32_t i) { return reinterpret_cast<T*>(address_of(done + i)); });
      }
    });
  }

 private:
  /// A thread loads a batch before it stores any of it, since a store would hold up the loads after it.
  template <uint32_t kBatch, typename T, typename PlaceOf>
  PT2KIT_HOST_DEVICE static void copy(Direction direction, ThreadPosition thread, T* words, uint32_t count,
                                      const PlaceOf& address_at) {
    PT2KIT_DO_NOT_UNROLL
    for (uint32_t first = thread.index; first < count; first += kBatch * thread.count) {
      T held[kBatch] = {};
      T* targets[kBatch] = {};
      PT2KIT_UNROLL
      for (uint32_t k = 0; k < kBatch; ++k) {
        const uint32_t i = first + k * thread.count;
        if (i >= count) continue;
        T* const address = address_at(i);
        held[k] = *(direction == Direction::scatter ? words + i : address);
        targets[k] = direction == Direction::scatter ? address : words + i;
      }
      PT2KIT_UNROLL
      for (uint32_t k = 0; k < kBatch; ++k) {
        if (first + k * thread.count < count) *targets[k] = held[k];
      }
    }
  }

  /// Moves as many words as it can by whole accesses, and returns their number.
  PT2KIT_HOST_DEVICE uint32_t move_groups(Direction direction, ThreadPosition thread) const {
    using Bytes16 = Group<uint32_t>;
    const uint32_t per_group = kAccessBytes / word_bytes;
    const bool runs_are_whole =
        positions.ids == nullptr || ((positions.run_length | positions.skipped) & (per_group - 1)) == 0;
    if (view.axes != 0 || count < per_group || !runs_are_whole || !is_aligned(packed) || !is_aligned(address_of(0)))
      return 0;
    auto* const groups = reinterpret_cast<Bytes16*>(packed);
    if (positions.ids == nullptr) {
      auto* const first = reinterpret_cast<Bytes16*>(address_of(0));
      copy<kInFlight>(direction, thread, groups, count / per_group, [=](uint32_t i) { return first + i; });
    } else {
      copy<1>(direction, thread, groups, count / per_group,
              [&](uint32_t i) { return reinterpret_cast<Bytes16*>(address_of(i * per_group)); });
    }
    return count / per_group * per_group;
  }
};

struct MoveKernel {
  using Shared = NothingShared;

  Move move;
  Direction direction;

  template <typename Block>
  PT2KIT_HOST_DEVICE void run(const Block& block, Shared& /*shared*/) const {
    block.each([&](uint32_t thread) { move.run(direction, in_grid(block, thread)); });
  }
};

/// Scatters a whole table of moves, with the same number of blocks for each.
struct CommitKernel {
  using Shared = NothingShared;

  const Move* table;
  uint32_t blocks_each;

  template <typename Block>
  PT2KIT_HOST_DEVICE void run(const Block& block, Shared& /*shared*/) const {
    block.each([&](uint32_t thread) {
      table[block.index / blocks_each].run(
          Direction::scatter, {block.index % blocks_each * kBlockThreads + thread, blocks_each * kBlockThreads});
    });
  }
};

}  // namespace pt2kit
// NOLINTEND(modernize-avoid-c-arrays)
