#pragma once

#include <cmath>

#include "formats/numeric/summary.h"
#include "gpu/kernels/block.h"

// NOLINTBEGIN(modernize-avoid-c-arrays): std::array is not usable in device code.
namespace pt2kit {

/// One tensor's result, which must be zeroed before a launch.
struct StatsResult {
  uint64_t magnitudes[kMagnitudeBins];
  Moments moments;
  uint32_t pieces_done;
};

/// A tensor, cut into pieces of `StatsArguments::piece_elements` and a remainder. Each piece is the work of one block.
struct StatsTensor {
  const std::byte* base;
  int64_t count;
  uint32_t first_piece;
  uint32_t piece_count;
  StatsResult* result;
  StridedView view;
};

struct StatsPiece {
  int64_t first;
  uint32_t count;
};

struct StatsArguments {
  const StatsTensor* tensors;  // The tensors are in the order of their pieces.
  uint32_t tensor_count;
  uint32_t piece_elements;  // The size is a multiple of 16.
  Moments* piece_moments;

  PT2KIT_HOST_DEVICE const StatsTensor& owner_of(uint32_t piece) const {
    uint32_t low = 0;
    for (uint32_t high = tensor_count; high - low > 1;) {
      const uint32_t middle = (low + high) / 2;
      const bool is_reached = tensors[middle].first_piece <= piece;
      low = is_reached ? middle : low;
      high = is_reached ? high : middle;
    }
    return tensors[low];
  }
};

/// Sums about a thread's first value, which keeps a large mean from swamping the deviation.
struct PivotedSums {
  double pivot = 0;
  double sum = 0;
  double squares = 0;

  PT2KIT_HOST_DEVICE void add(double value) {
    const double offset = value - pivot;
    sum += offset;
    squares = fma(offset, offset, squares);
  }

  PT2KIT_HOST_DEVICE void finish(Moments& moments) const {
    if (moments.finite == 0) return;
    const double shift = sum / static_cast<double>(moments.finite);
    const double deviations = squares - shift * sum;
    moments.mean = pivot + shift;
    moments.squared_deviations = deviations < 0 ? 0 : deviations;
  }
};

/// Summarizes any number of tensors of one dtype.
template <DType kDType>
struct StatsKernel {
  using Word = WordOf<kDType>;
  /// Weights crowd into a few bins, so each lane of a warp counts in a column, and so a memory bank, of its own.
  static constexpr uint32_t kColumns = 32;
  static constexpr bool kIsFloating = kFormatOf<kDType>.encoding >= Encoding::ieee;
  /// Whether float32 holds every value exactly.
  static constexpr bool kFitsFloat = sizeof(Word) <= (kIsFloating ? 4 : 2);

  struct Shared {
    uint32_t bins[kMagnitudeBins][kColumns];
    Moments passed[kBlockThreads / 2];
    bool is_last_piece;
  };
  static_assert(kMagnitudeBins == kBlockThreads, "each thread of a block clears and adds up one bin");

  StatsArguments arguments;

  template <typename Block>
  PT2KIT_HOST_DEVICE void run(const Block& block, Shared& shared) const {
    const StatsTensor& tensor = arguments.owner_of(block.index);
    const int64_t first = int64_t{block.index - tensor.first_piece} * arguments.piece_elements;
    const int64_t rest = tensor.count - first;
    const StatsPiece piece{first,
                           rest < arguments.piece_elements ? static_cast<uint32_t>(rest) : arguments.piece_elements};
    typename Block::template PerThread<Moments> moments;
    // Each thread begins at a column of its own, to keep to its own bank.
    block.each([&](uint32_t bin) {
      for (uint32_t i = 0; i < kColumns; ++i) shared.bins[bin][(bin + i) % kColumns] = 0;
    });
    block.each([&](uint32_t thread) {
      moments[thread] = summarize(tensor, piece, thread, &shared.bins[0][thread % kColumns]);
    });
    merge_into_first(block, shared, moments);
    block.each([&](uint32_t bin) {
      uint32_t count = 0;
      for (uint32_t i = 0; i < kColumns; ++i) count += shared.bins[bin][(bin + i) % kColumns];
      if (bin == 0) {
        arguments.piece_moments[block.index] = moments[bin];
        shared.is_last_piece = is_last_to_arrive(&tensor.result->pieces_done, tensor.piece_count);
        count -= static_cast<uint32_t>(moments[bin].zeros);
      }
      // In float32, only infinities and NaNs have the last exponent.
      if (!kFitsFloat || bin != kMagnitudeBins - 1) atomic_add(tensor.result->magnitudes + bin, uint64_t{count});
    });
    if (shared.is_last_piece) merge_pieces(block, shared, tensor, moments);
  }

  /// The merge has a fixed order, which gives the same last bits on every run.
  template <typename Block, typename EachThreads>
  PT2KIT_HOST_DEVICE static void merge_into_first(const Block& block, Shared& shared, EachThreads& moments) {
    for (uint32_t half = kBlockThreads / 2; half > 0; half /= 2) {
      block.each([&](uint32_t thread) {
        if (thread >= half && thread < 2 * half) shared.passed[thread - half] = moments[thread];
      });
      block.each([&](uint32_t thread) {
        if (thread < half) moments[thread].merge(shared.passed[thread]);
      });
    }
  }

  template <typename Block, typename EachThreads>
  PT2KIT_HOST_DEVICE void merge_pieces(const Block& block, Shared& shared, const StatsTensor& tensor,
                                       EachThreads& moments) const {
    block.each([&](uint32_t thread) {
      moments[thread] = {};
      PT2KIT_DO_NOT_UNROLL
      for (uint32_t i = thread; i < tensor.piece_count; i += kBlockThreads)
        moments[thread].merge(arguments.piece_moments[tensor.first_piece + i]);
    });
    merge_into_first(block, shared, moments);
    block.each([&](uint32_t thread) {
      if (thread == 0) tensor.result->moments = moments[thread];
    });
  }

  /// Visits one thread's words of a piece. `kBatch` loads are under way at once, or with 0 one word is read at a time.
  template <uint32_t kBatch, typename Visit>
  PT2KIT_HOST_DEVICE static void visit_words(const StatsTensor& tensor, StatsPiece piece, uint32_t thread,
                                             const Visit& visit) {
    constexpr uint32_t kGroup = Group<Word>::kSize;
    const Word* words = reinterpret_cast<const Word*>(tensor.base);
    const uint32_t groups = tensor.view.axes == 0 && is_aligned(words) ? piece.count / kGroup : 0;
    const auto* first = reinterpret_cast<const Group<Word>*>(groups > 0 ? words + piece.first : nullptr);
    uint32_t next = thread;
    if constexpr (kBatch > 0) {
      PT2KIT_DO_NOT_UNROLL
      for (; next + (kBatch - 1) * kBlockThreads < groups; next += kBatch * kBlockThreads) {
        Group<Word> held[kBatch];
        PT2KIT_UNROLL
        for (uint32_t k = 0; k < kBatch; ++k) held[k] = first[next + k * kBlockThreads];
        PT2KIT_UNROLL
        for (uint32_t i = 0; i < kBatch * kGroup; ++i) visit(held[i / kGroup].at(i % kGroup));
      }
    }
    PT2KIT_DO_NOT_UNROLL
    for (; next < groups; next += kBlockThreads) {
      PT2KIT_DO_NOT_UNROLL
      for (uint32_t i = 0; i < kGroup; ++i) visit(words[piece.first + next * kGroup + i]);
    }
    PT2KIT_DO_NOT_UNROLL
    for (uint32_t i = groups * kGroup + thread; i < piece.count; i += kBlockThreads)
      visit(words[tensor.view.offset_of(piece.first + i)]);
  }

  PT2KIT_HOST_DEVICE static Moments summarize(const StatsTensor& tensor, StatsPiece piece, uint32_t thread,
                                              uint32_t* column) {
    if constexpr (kFitsFloat) {
      const Moments hopeful = summarize_as_finite(tensor, piece, thread, column);
      return !kIsFloating || is_finite(hopeful.mean) ? hopeful
                                                     : summarize_any<0>(tensor, piece, thread, [](double /*value*/) {});
    } else {
      return summarize_any<2>(tensor, piece, thread,
                              [&](double value) { atomic_add(column + magnitude_bin(value) * kColumns, 1U); });
    }
  }

  PT2KIT_HOST_DEVICE static float widened(Word bits) {
#ifdef __CUDA_ARCH__
    if constexpr (kDType == DType::float16 || kDType == DType::float8_e5m2) {
      float value;
      asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(static_cast<uint16_t>(bits << (16 - 8 * sizeof(Word)))));
      return value;
    }
#endif
    constexpr NumberFormat kFormat = kFormatOf<kDType>;
    if (kIsFloating) return reinterpret_bits<float>(widen_to_float(static_cast<uint32_t>(bits), kFormat));
    if (kFormat.encoding == Encoding::boolean) return bits != 0 ? 1 : 0;
    return static_cast<float>(kFormat.encoding == Encoding::signed_integer ? static_cast<std::make_signed_t<Word>>(bits)
                                                                           : static_cast<int>(bits));
  }

  PT2KIT_HOST_DEVICE static uint64_t key_of(float value) {
    constexpr NumberFormat kFormat = kFormatOf < kIsFloating ? DType::float32 : kDType > ;
    return order_key(kIsFloating ? reinterpret_bits<uint32_t>(value) : static_cast<Word>(static_cast<int>(value)),
                     kFormat);
  }

  /// Summarizes without testing any value. If a value is not finite, the mean is not finite either, and only the bins
  /// are right.
  PT2KIT_HOST_DEVICE static Moments summarize_as_finite(const StatsTensor& tensor, StatsPiece piece, uint32_t thread,
                                                        uint32_t* column) {
    // Any value of the piece serves as the pivot.
    const Word* words = reinterpret_cast<const Word*>(tensor.base);
    PivotedSums sums{widened(words[tensor.view.offset_of(piece.first + thread * Group<Word>::kSize % piece.count)])};
    float high = reinterpret_bits<float>(kFloatSign | kFloatInfinity);
    float low = -high;
    uint32_t count = 0;
    uint32_t zeros = 0;
    visit_words<sizeof(Word) == 1 ? 2 : 4>(tensor, piece, thread, [&](Word bits) {
      const float value = widened(bits);
      sums.add(value);
      low = fminf(low, value);
      high = fmaxf(high, value);
      ++count;
      zeros += value == 0 ? 1 : 0;
      atomic_add(column + (reinterpret_bits<uint32_t>(value) >> kFloatMantissaBits & 0xff) * kColumns, 1U);
    });
    Moments moments;
    moments.finite = count;
    moments.zeros = zeros;
    if (count > 0) {
      moments.min_key = key_of(low);
      moments.max_key = key_of(high);
    }
    sums.finish(moments);
    return moments;
  }

  template <uint32_t kBatch, typename CountFinite>
  PT2KIT_HOST_DEVICE static Moments summarize_any(const StatsTensor& tensor, StatsPiece piece, uint32_t thread,
                                                  const CountFinite& count_finite) {
    Moments moments;
    PivotedSums sums;
    visit_words<kBatch>(tensor, piece, thread, [&](Word bits) {
      constexpr NumberFormat kFormat = kFormatOf<kDType>;
      const double value = to_double(bits, kFormat);
      if (kIsFloating && !is_finite(value)) {
        moments.nan += is_nan(value) ? 1 : 0;
        moments.positive_infinity += value > 0 ? 1 : 0;
        moments.negative_infinity += value < 0 ? 1 : 0;
        return;
      }
      if (moments.finite++ == 0) sums.pivot = value;
      sums.add(value);
      const uint64_t key = order_key(bits, kFormat);
      if (key < moments.min_key) moments.min_key = key;
      if (key > moments.max_key) moments.max_key = key;
      moments.zeros += value == 0 ? 1 : 0;
      count_finite(value);
    });
    sums.finish(moments);
    return moments;
  }
};

}  // namespace pt2kit
// NOLINTEND(modernize-avoid-c-arrays)
