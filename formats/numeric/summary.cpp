#include "formats/numeric/summary.h"

#include <algorithm>

#include "formats/io/bytes.h"
#include "formats/numeric/vector_kernels.h"

namespace pt2kit {
namespace {

/// One increment for each element is all the work: every figure follows exactly from the counts.
template <typename T>
void count_patterns(const std::byte* values, size_t count, uint32_t* occurrences) {
  constexpr size_t kPerWord = sizeof(uint32_t) / sizeof(T);
  constexpr size_t kWords = 64;
  size_t i = 0;
  for (; i + kPerWord * kWords <= count; i += kPerWord * kWords) {
    // In a run of one value, such as zeros, each increment would wait for the last.
    const std::byte* group = values + i * sizeof(T);
    if (load<uint64_t>(group) == load<uint64_t>(group + sizeof(T)) &&
        std::memcmp(group, group + sizeof(T), kWords * sizeof(uint32_t) - sizeof(T)) == 0) {
      occurrences[load<T>(group)] += kPerWord * kWords;
      continue;
    }
#pragma GCC unroll 8
    for (size_t word = 0; word < kWords; ++word) {
      const auto bits = load<uint32_t>(group + word * sizeof(uint32_t));
#pragma GCC unroll 4
      for (size_t part = 0; part < kPerWord; ++part) ++occurrences[static_cast<T>(bits >> (part * sizeof(T) * 8))];
    }
  }
  for (; i < count; ++i) ++occurrences[load<T>(values + i * sizeof(T))];
}

}  // namespace

void Summary::merge(const Summary& other) {
  moments.merge(other.moments);
  for (size_t bin = 0; bin < kMagnitudeBins; ++bin) magnitudes[bin] += other.magnitudes[bin];
}

Summarizer::Summarizer(DType dtype, size_t expected_count) : dtype_(dtype), format_(info(dtype).format) {
  constexpr size_t kPatternsPerElement = 16;  // Scanning this many empty counters costs about one slow element.
  if (format_.bytes > 2) return;
  const size_t patterns = size_t{1} << (format_.bytes * 8);
  if (expected_count * kPatternsPerElement >= patterns) occurrences_.resize(patterns);
}

void Summarizer::add(const std::byte* values, size_t count) {
  if (!occurrences_.empty()) {
    return (format_.bytes == 1 ? count_patterns<uint8_t> : count_patterns<uint16_t>)(values, count,
                                                                                     occurrences_.data());
  }
  if (dtype_ == DType::float32) {
    constexpr size_t kBlock = 4096;  // A block is read several times, so it should fit the L1 cache.
    for (size_t done = 0; done < count; done += kBlock) {
      add_floats(reinterpret_cast<const float*>(values) + done, std::min(kBlock, count - done));
    }
    return;
  }
  for (size_t i = 0; i < count; ++i) add_element(load_element(values, i, format_.bytes), 1);
}

void Summarizer::add_element(uint64_t bits, uint64_t times) {
  const double value = summary_.moments.add(bits, format_, times);
  if (is_finite(value) && value != 0) summary_.magnitudes[magnitude_bin(value)] += times;
}

void Summarizer::add_floats(const float* values, size_t count) {
  const FloatMoments block = vector_kernels().moments(values, count);
  if (!is_finite(block.sum)) {
    for (size_t i = 0; i < count; ++i) add_element(reinterpret_bits<uint32_t>(values[i]), 1);
    return;
  }
  const auto key = [&](float value) { return order_key(reinterpret_bits<uint32_t>(value), format_); };
  summary_.moments.merge({0, 0, 0, count, block.zeros, key(block.min), key(block.max),
                          block.sum / static_cast<double>(count), block.squared_deviations});
  // Neighbours often share an exponent, so they take turns among tables rather than wait on one counter.
  constexpr size_t kTables = 4;
  std::array<std::array<uint16_t, kMagnitudeBins>, kTables> tables{};
#pragma GCC unroll 4
  for (size_t i = 0; i < count; ++i) {
    ++tables[i % kTables][static_cast<uint8_t>(reinterpret_bits<uint32_t>(values[i]) >> kFloatMantissaBits)];
  }
  for (size_t bin = 0; bin < kMagnitudeBins; ++bin) {
    summary_.magnitudes[bin] += tables[0][bin] + tables[1][bin] + tables[2][bin] + tables[3][bin];
  }
  summary_.magnitudes[0] -= block.zeros;
}

Summary Summarizer::finish() {
  constexpr size_t kGroup = 32;
  for (size_t group = 0; group < occurrences_.size(); group += kGroup) {
    uint32_t any = 0;
    for (size_t i = 0; i < kGroup; ++i) any |= occurrences_[group + i];
    for (size_t bits = group; any != 0 && bits < group + kGroup; ++bits) {
      if (occurrences_[bits] != 0) add_element(bits, occurrences_[bits]);
    }
  }
  occurrences_.clear();
  return summary_;
}

}  // namespace pt2kit
