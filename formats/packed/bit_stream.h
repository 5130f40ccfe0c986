#pragma once

#include <algorithm>
#include <array>

#include "formats/io/bytes.h"
#include "formats/support/fail.h"

namespace pt2kit {

/// Packs fields from the lowest bit of each byte up.
class BitWriter {
 public:
  /// Appends at most `most_bits` to `out`, which must not be used until `finish`.
  BitWriter(std::string& out, size_t most_bits) : out_(out) {
    const size_t start = out.size();
    out.resize(start + most_bits / 8 + sizeof(pending_));
    next_ = out.data() + start;
  }

  /// `value` must fit in `width` bits, of which there are at most 56. Every call stores a whole word, since a branch on
  /// whether a word is full cannot be predicted.
  void put(uint64_t value, unsigned width) {
    pending_ |= value << used_;
    used_ += width;
    std::memcpy(next_, &pending_, sizeof(pending_));
    next_ += used_ / 8;
    pending_ >>= used_ / 8 * 8;
    used_ %= 8;
  }

  /// The Rice code: `value >> k` zeros, a one, then the low k bits. `k` is at most 24.
  void put_rice(uint32_t value, unsigned k) {
    uint32_t zeros = value >> k;
    for (; zeros >= 32; zeros -= 32) put(0, 32);
    put((uint64_t{value & ((1U << k) - 1)} << 1 | 1) << zeros, zeros + 1 + k);
  }

  void finish() { out_.resize(static_cast<size_t>(next_ - out_.data()) + (used_ + 7) / 8); }

 private:
  std::string& out_;
  char* next_ = nullptr;
  uint64_t pending_ = 0;
  unsigned used_ = 0;
};

class BitReader {
 public:
  explicit BitReader(std::string_view data) : data_(data) {}

  uint64_t get(unsigned width) {
    const uint64_t value = peek() & ((uint64_t{1} << width) - 1);
    skip(width);
    return value;
  }

  /// `k` is at most 24, so that one peek holds the end of the zeros and the low bits.
  uint64_t get_rice(unsigned k) {
    uint64_t zeros = 0;
    uint64_t bits = peek();
    for (; static_cast<uint32_t>(bits) == 0; zeros += 32, bits = peek()) skip(32);
    const auto more = static_cast<unsigned>(std::countr_zero(bits));
    skip(more + 1 + k);
    return (zeros + more) << k | (bits >> (more + 1) & ((uint64_t{1} << k) - 1));
  }

  /// Calls `take` with each of `count` Rice codes. Four short codes come from one load, which saves its latency.
  template <typename Take>
  void get_rice_codes(size_t count, unsigned k, const Take& take) {
    while (count > 0) {
      std::array<uint64_t, 4> codes{};
      uint64_t bits = peek();
      unsigned width = 0;
      for (uint64_t& code : codes) {
        const auto zeros = static_cast<unsigned>(std::countr_zero(bits | uint64_t{1} << 62));
        bits >>= zeros + 1;
        code = uint64_t{zeros} << k | (bits & ((uint64_t{1} << k) - 1));
        bits >>= k;
        width += zeros + 1 + k;
      }
      if (count < codes.size() || width > kPeekedBits) {
        take(get_rice(k));
        --count;
        continue;
      }
      skip(width);
      for (const uint64_t code : codes) take(code);
      count -= codes.size();
    }
  }

  size_t bytes_used() const { return (position_ + 7) / 8; }

 private:
  static constexpr unsigned kPeekedBits = 57;

  /// The next bits, of which at least `kPeekedBits` are valid. Zeros follow the end of the data.
  uint64_t peek() const {
    const size_t byte = position_ / 8;
    if (data_.size() - byte < sizeof(uint64_t)) [[unlikely]]
      return last_bytes(data_.substr(byte)) >> (position_ % 8);
    return load<uint64_t>(data_.data() + byte) >> (position_ % 8);
  }

  static uint64_t last_bytes(std::string_view rest) {
    uint64_t bits = 0;
    std::ranges::copy(rest, reinterpret_cast<char*>(&bits));
    return bits;
  }

  void skip(unsigned width) {
    position_ += width;
    if (position_ > data_.size() * 8) fail_damaged("a chunk is cut off");
  }

  std::string_view data_;
  size_t position_ = 0;
};

}  // namespace pt2kit
