#include "tests/fuzz/mutate_json.h"

#include <array>

namespace pt2kit::test {
namespace {

/// Where the value that begins at `start` ends.
size_t end_of_value(std::string_view text, size_t start) {
  int depth = 0;
  bool quoted = false;
  for (size_t at = start; at < text.size(); ++at) {
    const char c = text[at];
    if (c == '\\') ++at;
    quoted ^= c == '"';
    if (quoted) continue;
    if (depth == 0 && (c == ',' || c == '}' || c == ']')) return at;
    depth += c == '{' || c == '[' ? 1 : c == '}' || c == ']' ? -1 : 0;
  }
  return text.size();
}

/// The position after some key or some opening bracket, or the end of the text.
size_t some_value(Random& random, std::string_view text) {
  const std::string_view lead = random() % 4 == 0 ? "[" : "\":";
  const size_t found = text.find(lead, random() % (text.size() + 1));
  return found == std::string_view::npos ? text.size() : found + lead.size();
}

}  // namespace

std::string mutate_json(Random& random, std::string text) {
  constexpr auto kValues = std::to_array<std::string_view>(
      {"0", "1", "2", "-1", "7", "13", "4294967296", "72057594037927936", "9223372036854775807", "-9223372036854775808",
       "1.5", "null", "[]", "{}", "\"\"", "\"meta\"", "\"cuda\"", "true", "false"});
  const size_t start = some_value(random, text);
  std::string value(kValues[random() % kValues.size()]);
  if (random() % 2 == 0) {
    // What the same key has elsewhere is the likeliest to be taken, and to contradict something.
    const size_t lead = std::min<size_t>(start, 6);
    const size_t twin = text.find(text.substr(start - lead, lead), random() % (text.size() + 1));
    const size_t other = twin == std::string::npos ? some_value(random, text) : twin + lead;
    value = text.substr(other, end_of_value(text, other) - other);
  }
  return text.replace(start, end_of_value(text, start) - start, value);
}

}  // namespace pt2kit::test
