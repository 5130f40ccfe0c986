#include "formats/io/json_stream.h"

#ifdef __SSE2__
#define RAPIDJSON_SSE2
#endif
// RapidJSON 1.1 adds to a null pointer to learn that its stack is empty, which would stop the fuzzer at once.
#ifdef __clang__
#pragma clang attribute push(__attribute__((no_sanitize("pointer-overflow"))), apply_to = function)
#endif
#include <rapidjson/error/en.h>
#include <rapidjson/reader.h>
#ifdef __clang__
#pragma clang attribute pop
#endif

#include <utility>

#include "formats/io/crc.h"
#include "formats/io/sniff.h"
#include "formats/support/limits.h"

namespace pt2kit {
namespace {

// The bytes past the end of the window, for its terminator and for RapidJSON's vector loads.
constexpr size_t kPadding = 32;
// A value that the window cuts off is reported no further back than the longest token: a pair of \u escapes.
constexpr size_t kLongestToken = 16;

/// Whether RapidJSON's vector code reads a text correctly. That code checks no UTF-8, and in release 1.1 it lets the
/// control characters from 0x1a to 0x1f into strings.
bool is_plain(std::string_view text) {
  constexpr uint64_t kEachByte = 0x0101010101010101;
  // The result has a byte's top bit set if a byte is not ASCII, or lies from 0x18 to 0x1f.
  const auto doubts_in = [](uint64_t word) {
    const uint64_t distance = (word & 0xf8 * kEachByte) ^ 0x18 * kEachByte;
    return word | ((distance - kEachByte) & ~distance);
  };
  uint64_t doubts = 0;
  for (; text.size() >= sizeof(doubts); text.remove_prefix(sizeof(doubts)))
    doubts |= doubts_in(load<uint64_t>(text.data()));
  for (const char letter : text) doubts |= doubts_in(static_cast<uint8_t>(letter));
  return (doubts & 0x80 * kEachByte) == 0;
}

void enter(uint64_t& depth) {
  if (++depth > limits::kNesting) fail_invalid("JSON nests deeper than the limit of {}", limits::kNesting);
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming,bugprone-derived-method-shadowing-base-method): RapidJSON names these.
/// RapidJSON's reader, and the handler of what it finds.
struct JsonStream::Parser : rapidjson::BaseReaderHandler<rapidjson::UTF8<>, Parser> {
  /// RapidJSON's own allocator would write through a null pointer when memory runs out.
  struct Allocator : rapidjson::CrtAllocator {
    static void* Realloc(void* old, size_t /*old_size*/, size_t size) {
      void* memory = std::realloc(old, size);
      return memory != nullptr ? memory : throw std::bad_alloc();
    }
  };

  bool String(const char* text, rapidjson::SizeType size, bool /*copy*/) {
    last_text = {text, size};
    return true;
  }
  bool StartObject() {
    enter(depth);
    return true;
  }
  bool StartArray() {
    enter(depth);
    return true;
  }
  bool EndObject(rapidjson::SizeType /*count*/) { return --depth, true; }
  bool EndArray(rapidjson::SizeType /*count*/) { return --depth, true; }

  rapidjson::GenericReader<rapidjson::UTF8<>, rapidjson::UTF8<>, Allocator> reader;
  uint64_t depth = 0;
  std::string_view last_text;  // This text lies in the reader's own stack, which the next value overwrites.
};
// NOLINTEND(readability-identifier-naming,bugprone-derived-method-shadowing-base-method)

JsonStream::JsonStream(const ByteSource& bytes, size_t window_bytes, Parser& parser)
    : bytes_(bytes), parser_(parser), window_(std::min<uint64_t>(window_bytes, bytes.size() + 1) + kPadding) {}

void JsonStream::read(const ByteSource& bytes, std::optional<uint32_t> crc,
                      const std::function<void(JsonStream&)>& read, size_t window_bytes) {
  bytes.check_size(limits::kJsonBytes);
  Parser parser;
  JsonStream json(bytes, window_bytes, parser);
  const auto check_crc = [&] {
    while (crc && (json.at_ = json.end_, json.refill())) continue;
    if (crc && json.crc_ != *crc) fail_crc(bytes.name());
  };
  json.refill();
  try {
    in_context(bytes.name(), [&] {
      json.at_ = json_start({json.window_.data(), json.end_});
      read(json);
      if (json.offset() != bytes.size()) json.fail_expecting("the end");
    });
  } catch (const Error&) {
    check_crc();
    throw;
  }
  check_crc();
}

bool JsonStream::refill() {
  if (bytes_read_ == bytes_.size()) return false;
  std::memmove(window_.data(), window_.data() + at_, end_ - at_);
  end_ -= std::exchange(at_, 0);
  if (2 * end_ + kPadding > window_.size()) window_.resize(2 * window_.size());
  const std::span fresh(&window_[end_],
                        std::min<uint64_t>(window_.size() - kPadding - end_, bytes_.size() - bytes_read_));
  bytes_.read(bytes_read_, std::as_writable_bytes(fresh));
  crc_ = extend_crc(crc_, std::as_bytes(fresh));
  is_plain_ &= is_plain({fresh.data(), fresh.size()});
  bytes_read_ += fresh.size();
  window_[end_ += fresh.size()] = '\0';
  return true;
}

char JsonStream::peek_past_space() {
  do {
    while (window_[at_] == ' ' || window_[at_] == '\n' || window_[at_] == '\r' || window_[at_] == '\t') ++at_;
  } while (at_ == end_ && refill());
  return window_[at_];
}

uint64_t JsonStream::offset() {
  peek();
  return bytes_read_ - (end_ - at_);
}

std::string_view JsonStream::raw() {
  constexpr unsigned kFlags = rapidjson::kParseStopWhenDoneFlag | rapidjson::kParseNanAndInfFlag;
  peek();
  for (;;) {
    rapidjson::StringStream stream(&window_[at_]);
    parser_.depth = depth_;
    // Checking UTF-8 turns the vector code off, and PyTorch writes only ASCII.
    const rapidjson::ParseResult result =
        is_plain_ ? parser_.reader.Parse<kFlags>(stream, parser_)
                  : parser_.reader.Parse<kFlags | rapidjson::kParseValidateEncodingFlag>(stream, parser_);
    const size_t size = result.IsError() ? result.Offset() : stream.Tell();
    if (at_ + size + kLongestToken > end_ && refill()) continue;
    if (result.IsError())
      fail_invalid("not valid JSON at byte {}: {}", offset() + size, rapidjson::GetParseError_En(result.Code()));
    return {&window_[std::exchange(at_, at_ + size)], size};
  }
}

std::string_view JsonStream::text() {
  if (peek() != '"') fail_expecting("a string");
  // Nearly every text is a short name that stands for itself, and starting the reader would take longer than this.
  const char* first = &window_[at_ + 1];
  const char* last = first;
  while (static_cast<signed char>(*last) >= ' ' && *last != '"' && *last != '\\') ++last;
  if (last[0] == '"' && last[1] > ' ') {  // The window will not move when the next character is examined.
    at_ += static_cast<size_t>(last - first) + 2;
    return {first, last};
  }
  raw();
  return parser_.last_text;
}

bool JsonStream::boolean() {
  if (peek() != 't' && peek() != 'f') fail_expecting("true or false");
  return raw() == "true";
}

std::string_view JsonStream::key() {
  const std::string_view name = text();
  if (peek() != ':') fail_expecting("a colon");
  ++at_;
  return name;
}

bool JsonStream::open(char opening, char closing) {
  if (peek() != opening) fail_expecting(opening == '[' ? "a list" : "an object");
  ++at_;
  enter(depth_);
  return peek() != closing || go_on(closing);
}

bool JsonStream::go_on(char closing) {
  const char next = peek();
  if (next != ',' && next != closing) fail_expecting(closing == ']' ? "',' or ']'" : "',' or '}'");
  ++at_;
  if (next == closing) --depth_;
  return next == ',';
}

void JsonStream::fail_expecting(std::string_view what) {
  constexpr size_t kLongestQuote = 20;
  const uint64_t at = offset();
  const std::string_view found(&window_[at_], std::min(end_ - at_, kLongestQuote));
  fail_invalid("not valid JSON of its kind: expected {} at byte {}, found {}", what, at,
               found.empty() ? "the end" : printable(found));
}

void JsonStream::fail_repeated_key(std::string_view key) { fail_invalid("the key '{}' appears twice", printable(key)); }

}  // namespace pt2kit
