#pragma once

#include <algorithm>

#include "formats/io/bytes.h"
#include "formats/support/fail.h"

namespace pt2kit {

/// Packs fields from the lowest bit of each byte up.
class BitWriter {
 public:
  explicit BitWriter(std::string& out) : out_(out) {}

  /// `value` must fit in `width` bits, of which there are at most 32.
  void put(uint64_t value, unsigned width) {
    pending_ |= value << used_;
    used_ += width;
    if (used_ < 32) return;
    append(out_, static_cast<uint32_t>(pending_));
    pending_ >>= 32;
    used_ -= 32;
  }

  /// The Rice code: `value >> k` zeros, a one, then the low k bits.
  void put_rice(uint32_t value, unsigned k) {
    uint32_t zeros = value >> k;
    for (; zeros >= 32; zeros -= 32) put(0, 32);
    put(uint64_t{1} << zeros, zeros + 1);
    put(value & ((1U << k) - 1), k);
  }

  void finish() { out_.append(reinterpret_cast<const char*>(&pending_), (used_ + 7) / 8); }

 private:
  std::string& out_;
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

  uint64_t get_rice(unsigned k) {
    uint64_t zeros = 0;
    for (; static_cast<uint32_t>(peek()) == 0; zeros += 32) skip(32);
    const auto more = static_cast<unsigned>(std::countr_zero(peek()));
    skip(more + 1);
    return (zeros + more) << k | get(k);
  }

  size_t bytes_used() const { return (position_ + 7) / 8; }

 private:
  uint64_t peek() const {
    const size_t byte = position_ / 8;
    if (data_.size() - byte >= sizeof(uint64_t)) return load<uint64_t>(data_.data() + byte) >> (position_ % 8);
    uint64_t bits = 0;
    std::copy(data_.begin() + byte, data_.end(), reinterpret_cast<char*>(&bits));
    return bits >> (position_ % 8);
  }

  void skip(unsigned width) {
    position_ += width;
    if (position_ > data_.size() * 8) fail_damaged("a chunk is cut off");
  }

  std::string_view data_;
  size_t position_ = 0;
};

}  // namespace pt2kit
