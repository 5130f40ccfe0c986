#pragma once

#include <algorithm>
#include <functional>
#include <initializer_list>
#include <vector>

#include "formats/io/bytes.h"
#include "formats/support/fail.h"

namespace pt2kit {

/// Reads JSON in order, through a window that is no larger than the longest value that is taken or skipped whole.
/// Each method consumes one value. A text that it gives is valid until the next call.
class JsonStream {
 public:
  using Keys = std::initializer_list<std::string_view>;
  static constexpr size_t kWindowBytes = 128 << 10;

  /// Runs `read` on the one value of `bytes`, whose name any error gets. A wrong `crc` outranks what `read` found.
  static void read(const ByteSource& bytes, std::optional<uint32_t> crc, const std::function<void(JsonStream&)>& read,
                   size_t window_bytes = kWindowBytes);

  /// The first character of the next value. It is not consumed.
  char peek() {
    at_ += window_[at_] == ' ' ? 1 : 0;  // Python writes a space after each comma and colon.
    return window_[at_] > ' ' ? window_[at_] : peek_past_space();
  }
  /// Where the next value begins in the bytes.
  uint64_t offset();
  /// Where the last value ended.
  uint64_t position() const { return bytes_read_ - (end_ - at_); }

  std::string_view text();
  bool boolean();
  /// Consumes any value and returns its text. Python's bare NaN and Infinity are allowed.
  std::string_view raw();

  /// Calls `take()` for each item of a list.
  template <typename Take>
  void items(const Take& take) {
    for (bool more = open('[', ']'); more; more = go_on(']')) take();
  }

  /// Calls `take(key)` for each member of an object.
  template <typename Take>
  void members(const Take& take) {
    for (bool more = open('{', '}'); more; more = go_on('}')) take(key());
  }

  /// Calls `take(key)` for the listed members of an object, and skips the others. A listed key may appear only once.
  template <typename Take>
  void fields(Keys required, Keys optional, const Take& take) {
    uint32_t seen = 0;
    members([&](std::string_view key) {
      const auto* known = std::ranges::find(required, key);
      auto position = static_cast<size_t>(known - required.begin());
      if (known == required.end()) {
        known = std::ranges::find(optional, key);
        if (known == optional.end()) return void(raw());
        position += static_cast<size_t>(known - optional.begin());
      }
      if ((seen >> position & 1) != 0) fail_repeated_key(key);
      seen |= 1U << position;
      take(*known);
    });
    if (const auto present = static_cast<size_t>(std::countr_one(seen)); present < required.size())
      fail_invalid("unexpected content: key '{}' not found", required.begin()[present]);
  }

  [[noreturn]] static void fail_repeated_key(std::string_view key);

 private:
  struct Parser;

  JsonStream(const ByteSource& bytes, size_t window_bytes, Parser& parser);

  /// Moves the window on, and widens it if it holds one unfinished value. False at the end of the bytes.
  bool refill();
  char peek_past_space();
  bool open(char opening, char closing);
  bool go_on(char closing);
  std::string_view key();
  [[noreturn]] void fail_expecting(std::string_view what);

  const ByteSource& bytes_;
  Parser& parser_;
  std::vector<char> window_;
  size_t at_ = 0;
  size_t end_ = 0;
  uint64_t bytes_read_ = 0;
  uint32_t crc_ = 0;
  uint64_t depth_ = 0;
  bool is_plain_ = true;
};

}  // namespace pt2kit
