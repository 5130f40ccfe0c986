#pragma once

// What every kernel is made of. A kernel is plain data with a type `Shared` and a method `run(block, shared)`, which
// CUDA and the tests' simulated device both call for each block. The block gives:
//
//   index, count     its index in the grid, and the number of blocks
//   each(phase)      calls `phase(thread)` for all its threads, in any order, and then waits for them all
//   PerThread<T>     a `T` for each thread that lasts from one phase to the next
//
// Code outside a phase must only read, and go the same way in all threads. Shared memory starts with any content.

#include <cstddef>
#include <type_traits>

#include "formats/numeric/element.h"

#ifdef __CUDA_ARCH__
#define PT2KIT_UNROLL _Pragma("unroll")
#define PT2KIT_DO_NOT_UNROLL _Pragma("unroll 1")
#else
#define PT2KIT_UNROLL
#define PT2KIT_DO_NOT_UNROLL
#endif

// NOLINTBEGIN(modernize-avoid-c-arrays): std::array is not usable in device code.
namespace pt2kit {

constexpr uint32_t kBlockThreads = 256;

struct NothingShared {};

template <DType kDType>
constexpr NumberFormat kFormatOf = info(kDType).format;

template <DType kDType, uint32_t kBytes = kFormatOf<kDType>.bytes>
using WordOf =
    std::conditional_t<kBytes == 1, uint8_t,
                       std::conditional_t<kBytes == 2, uint16_t, std::conditional_t<kBytes == 4, uint32_t, uint64_t>>>;

/// A thread's position among all that share one piece of work.
struct ThreadPosition {
  uint32_t index;
  uint32_t count;
};

template <typename Block>
PT2KIT_HOST_DEVICE ThreadPosition in_grid(const Block& block, uint32_t thread) {
  return {block.index * kBlockThreads + thread, block.count * kBlockThreads};
}

/// The widest access that a GPU thread can make.
constexpr uint32_t kAccessBytes = 16;

/// Words that are loaded or stored together, by whole accesses. They are held 32 bits to a register.
template <typename T, uint32_t kCount = kAccessBytes / sizeof(T)>
struct alignas(kAccessBytes) Group {
  using Cell = std::conditional_t<sizeof(T) == 8, uint64_t, uint32_t>;
  static constexpr uint32_t kSize = kCount;
  static constexpr uint32_t kPerCell = sizeof(T) >= 4 ? 1 : 4 / sizeof(T);

  Cell cells[kCount / kPerCell];

  PT2KIT_HOST_DEVICE T at(uint32_t i) const {
    return static_cast<T>(cells[i / kPerCell] >> (i % kPerCell * sizeof(T) * 8));
  }
  /// The word at `i` must be zero before.
  PT2KIT_HOST_DEVICE void put(uint32_t i, T word) {
    cells[i / kPerCell] |= Cell{word} << (i % kPerCell * sizeof(T) * 8);
  }
};

PT2KIT_HOST_DEVICE bool is_aligned(const void* address) {
  return reinterpret_cast<uintptr_t>(address) % kAccessBytes == 0;
}

// The simulated device runs one thread at a time, so off a GPU these operations need not be atomic.
template <typename T>
PT2KIT_HOST_DEVICE void atomic_add(T* total, T value) {
  if (value == 0) return;
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(T) == 8 && std::is_integral_v<T>) {
    atomicAdd(reinterpret_cast<unsigned long long*>(total), value);
  } else {
    atomicAdd(total, value);
  }
#else
  *total += value;
#endif
}

/// Adds a count of one tile's elements, which fits 32 bits. Shared memory adds 64 bits only by retrying.
PT2KIT_HOST_DEVICE void atomic_count(uint64_t* total, uint64_t count) {
  atomic_add(reinterpret_cast<uint32_t*>(total), static_cast<uint32_t>(count));
}

/// Raises a maximum of doubles that are not negative, whose bits sort as they do.
PT2KIT_HOST_DEVICE void atomic_raise(double* largest, double value) {
  if (!(value > *static_cast<volatile double*>(largest))) return;
#ifdef __CUDA_ARCH__
  atomicMax(reinterpret_cast<unsigned long long*>(largest), reinterpret_bits<unsigned long long>(value));
#else
  *largest = value;
#endif
}

/// Counts a block as done, and says whether it is the last of `blocks`. The last block then sees what the calling
/// threads of all other blocks wrote before they called.
PT2KIT_HOST_DEVICE bool is_last_to_arrive(uint32_t* arrived, uint32_t blocks) {
#ifdef __CUDA_ARCH__
  __threadfence();
  const bool is_last = atomicAdd(arrived, 1U) + 1 == blocks;
  __threadfence();
  return is_last;
#else
  return ++*arrived == blocks;
#endif
}

PT2KIT_HOST_DEVICE void atomic_merge(CastTally* total, const CastTally& part) {
  atomic_count(&total->nan, part.nan);
  atomic_count(&total->infinite, part.infinite);
  atomic_count(&total->positive_infinite, part.positive_infinite);
  atomic_count(&total->overflow, part.overflow);
  atomic_count(&total->inexact, part.inexact);
  atomic_count(&total->flushed, part.flushed);
  atomic_raise(&total->max_error, part.max_error);
}

/// Calls `work(position, tally)` in every thread of the grid, and adds the tallies to `total`. The tallies are summed
/// in shared memory first, so that the whole grid does not queue for one address.
template <typename Block, typename Tally, typename Work>
PT2KIT_HOST_DEVICE void run_with_tally(const Block& block, Tally& shared, Tally* total, const Work& work) {
  block.each([&](uint32_t thread) {
    if (thread == 0) shared = {};
  });
  block.each([&](uint32_t thread) {
    Tally own;
    work(in_grid(block, thread), own);
    atomic_merge(&shared, own);
  });
  block.each([&](uint32_t thread) {
    if (thread == 0) atomic_merge(total, shared);
  });
}

/// Turns a row-major position into an offset in words.
struct StridedView {
  /// The most axes after neighbours that run on into each other are merged. The parts of a complex number may take one
  /// axis.
  static constexpr uint32_t kMostAxes = 17;

  uint32_t axes = 0;  // The number of axes is 0 if the view is row-major.
  int64_t sizes[kMostAxes] = {};
  int64_t strides[kMostAxes] = {};

  PT2KIT_HOST_DEVICE int64_t offset_of(int64_t position) const {
    if (axes == 0) return position;
    int64_t offset = 0;
    PT2KIT_DO_NOT_UNROLL
    for (uint32_t axis = axes; axis-- > 0; position /= sizes[axis]) offset += position % sizes[axis] * strides[axis];
    return offset;
  }
};

}  // namespace pt2kit
// NOLINTEND(modernize-avoid-c-arrays)
