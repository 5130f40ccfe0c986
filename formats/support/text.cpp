#include "formats/support/text.h"

#include <fnmatch.h>
#include <utf8.h>

#include <algorithm>
#include <charconv>

#include "formats/support/fail.h"

namespace pt2kit {
namespace {

struct CodePoint {
  uint32_t value = 0;
  size_t bytes = 0;  // The size is 0 for invalid UTF-8.
};

CodePoint first_code_point(std::string_view text) {
  constexpr size_t kLongest = 4;
  const std::string_view start = text.substr(0, kLongest);
  if (utf8::find_invalid(start.begin(), start.end()) == start.begin()) return {};
  const char* next = start.data();
  const uint32_t value = utf8::unchecked::next(next);
  return {value, static_cast<size_t>(next - start.data())};
}

bool steers_terminal(uint32_t c) {
  return c < 0x20 || (c >= 0x7f && c < 0xa0) || (c >= 0x2028 && c <= 0x202e) || (c >= 0x2066 && c <= 0x2069);
}

}  // namespace

std::string printable(std::string_view text) {
  std::string out;
  while (!text.empty()) {
    const CodePoint point = first_code_point(text);
    if (point.bytes == 0 || (point.bytes == 1 && steers_terminal(point.value))) {
      out += fmt::format("\\x{:02x}", static_cast<uint8_t>(text[0]));
    } else if (steers_terminal(point.value)) {
      out += fmt::format("\\u{:04x}", point.value);
    } else {
      out += text.substr(0, point.bytes);
    }
    text.remove_prefix(std::max<size_t>(point.bytes, 1));
  }
  return out;
}

bool is_utf8(std::string_view text) { return utf8::is_valid(text.begin(), text.end()); }

std::vector<std::string_view> split(std::string_view text, char separator) {
  std::vector<std::string_view> parts;
  for (size_t end = 0; (end = text.find(separator)) != std::string_view::npos; text.remove_prefix(end + 1)) {
    parts.push_back(text.substr(0, end));
  }
  parts.push_back(text);
  return parts;
}

std::string join(const std::vector<std::string>& parts, std::string_view separator) {
  std::string out;
  for (size_t i = 0; i < parts.size(); ++i) out.append(i == 0 ? "" : separator).append(parts[i]);
  return out;
}

std::optional<int64_t> parse_integer(std::string_view text) {
  int64_t value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc{} || end != text.data() + text.size()) return std::nullopt;
  return value;
}

bool matches_any(const std::vector<std::string>& globs, const std::string& name) {
  return matches_weight(globs, {}, name);
}

bool matches_weight(const std::vector<std::string>& globs, std::string_view model, const std::string& name) {
  return std::ranges::any_of(globs, [&](const std::string& glob) {
    const auto matches = [&](const std::string& text) {
      return glob == text || fnmatch(glob.c_str(), text.c_str(), 0) == 0;
    };
    return matches(name) ||
           (!model.empty() && glob.find(':') != std::string::npos && matches(fmt::format("{}:{}", model, name)));
  });
}

bool is_selected(std::string_view model, const std::string& name, const std::vector<std::string>& only,
                 const std::vector<std::string>& exclude) {
  return (only.empty() || matches_weight(only, model, name)) && !matches_weight(exclude, model, name);
}

std::string_view parent_module(std::string_view name) {
  const size_t dot = name.rfind('.');
  return name.substr(0, dot == std::string_view::npos ? 0 : dot);
}

std::string_view leaf_name(std::string_view name) { return name.substr(name.rfind('.') + 1); }

bool is_within(std::string_view name, std::string_view prefix) {
  return name.starts_with(prefix) && (prefix.empty() || name.size() == prefix.size() || name[prefix.size()] == '.');
}

bool is_word_of(std::string_view list, std::string_view word) { return std::ranges::count(split(list, ' '), word) > 0; }

std::string first_few(std::vector<std::string> names) {
  constexpr size_t kMostShown = 5;
  const size_t count = names.size();
  names.resize(std::min(count, kMostShown));
  return join(names, ", ") + (count > kMostShown ? fmt::format(" and {} more", count - kMostShown) : "");
}

bool stays_inside(std::string_view path) {
  const auto parts = split(path, '/');
  return !path.starts_with('/') && path.find('\0') == std::string_view::npos &&
         std::ranges::find(parts, "..") == parts.end();
}

std::string counted(uint64_t count, std::string_view noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

std::string_view trimmed(std::string_view text) {
  constexpr std::string_view kSpace = " \t\r\n";
  text.remove_prefix(std::min(text.find_first_not_of(kSpace), text.size()));
  return text.substr(0, text.find_last_not_of(kSpace) + 1);
}

std::string lower_case(std::string_view text) {
  std::string lower(text);
  for (char& letter : lower) letter = letter >= 'A' && letter <= 'Z' ? static_cast<char>(letter - 'A' + 'a') : letter;
  return lower;
}

}  // namespace pt2kit
