#include "formats/io/json.h"

#include <algorithm>
#include <array>

#include "formats/io/json_stream.h"
#include "formats/io/sniff.h"
#include "formats/support/limits.h"

namespace pt2kit {
namespace {

// A bare word is held as a string behind a noncharacter, which no real text has.
constexpr std::string_view kBarePrefix = "\xef\xb7\x90";
constexpr std::array<std::string_view, 3> kBareWords = {"-Infinity", "Infinity", "NaN"};

std::string quote_bare_words(std::string_view text) {
  std::string out;
  out.reserve(text.size());
  bool in_string = false;
  for (size_t i = 0; i < text.size(); ++i) {
    const auto* word = in_string
                           ? kBareWords.end()
                           : std::ranges::find_if(kBareWords, [&](auto w) { return text.substr(i).starts_with(w); });
    if (word != kBareWords.end()) {
      out += fmt::format("\"{}{}\"", kBarePrefix, *word);
      i += word->size() - 1;
      continue;
    }
    out += text[i];
    if (text[i] == '"') in_string = !in_string;
    if (text[i] == '\\' && i + 1 < text.size()) out += text[++i];
  }
  return out;
}

/// nlohmann's own builder searches an ordered object for every key that it adds, which is quadratic.
class DocumentBuilder {
 public:
  bool null() { return add(nullptr); }
  bool boolean(bool value) { return add(value); }
  bool number_integer(int64_t value) { return add(value); }
  bool number_unsigned(uint64_t value) { return add(value); }
  bool number_float(double value, const std::string& /*text*/) { return add(value); }
  bool string(std::string& value) { return add(value); }
  static bool binary(Json::binary_t& /*value*/) { return false; }
  bool key(std::string& key) {
    keys_.push_back(key);
    return true;
  }
  bool start_object(size_t /*size*/) { return open(); }
  bool start_array(size_t /*size*/) { return open(); }

  bool end_array() {
    const auto first = values_.begin() + close();
    Json array = Json::array_t(std::make_move_iterator(first), std::make_move_iterator(values_.end()));
    values_.erase(first, values_.end());
    return add(std::move(array));
  }

  bool end_object() {
    const auto first = values_.begin() + close();
    const auto first_key = keys_.end() - (values_.end() - first);
    sorted_.assign(first_key, keys_.end());
    std::ranges::sort(sorted_);
    if (const auto twice = std::ranges::adjacent_find(sorted_); twice != sorted_.end())
      JsonStream::fail_repeated_key(*twice);
    Json object = Json::object();
    auto& members = object.get_ref<Json::object_t&>();
    members.reserve(sorted_.size());
    auto key = first_key;
    for (auto value = first; value != values_.end(); ++value)
      members.emplace_back(std::move(*key++), std::move(*value));
    keys_.erase(first_key, keys_.end());
    values_.erase(first, values_.end());
    return add(std::move(object));
  }

  static bool parse_error(size_t /*position*/, const std::string& /*token*/, const Json::exception& error) {
    constexpr size_t kLongestQuote = 200;
    const std::string_view what = error.what();
    fail_invalid("not valid JSON: {}", printable(what.substr(what.find("] ") + 2, kLongestQuote)));
  }

  Json take() { return std::move(values_.front()); }

 private:
  bool add(Json value) {
    values_.push_back(std::move(value));
    return true;
  }
  bool open() {
    if (starts_.size() >= limits::kNesting) fail_invalid("JSON nests deeper than the limit of {}", limits::kNesting);
    starts_.push_back(static_cast<ptrdiff_t>(values_.size()));
    return true;
  }
  ptrdiff_t close() {
    const ptrdiff_t start = starts_.back();
    starts_.pop_back();
    return start;
  }

  std::vector<Json> values_;
  std::vector<std::string> keys_;
  std::vector<std::string_view> sorted_;
  std::vector<ptrdiff_t> starts_;
};

[[noreturn]] void fail_type(const Json& json, std::string_view expected) {
  constexpr size_t kLongestQuote = 60;
  if (json.is_string() && Json::parse(json.get_ref<const std::string&>(), nullptr, false).is_number())
    fail_invalid("expected {}, found {} in quotes", expected, dump_json(json).substr(0, kLongestQuote));
  fail_invalid("expected {}, found {}", expected,
               json.is_structured() ? json.type_name() : dump_json(json).substr(0, kLongestQuote));
}

}  // namespace

Json parse_json(std::string_view text, std::string_view name) {
  std::string quoted;
  if (text.find("Infinity") != std::string_view::npos || text.find("NaN") != std::string_view::npos) {
    quoted = quote_bare_words(text);
    text = quoted;
  }
  return in_context(name, [&] {
    DocumentBuilder builder;
    Json::sax_parse(text.data() + json_start(text), text.data() + text.size(), &builder);
    return builder.take();
  });
}

Json read_json(const ByteSource& bytes) { return parse_json(bytes.read_all(limits::kJsonBytes), bytes.name()); }

Json read_json(JsonStream& stream) { return parse_json(stream.raw(), "a value"); }

namespace {

std::string with_bare_words(const Json& json, int indent, bool strict) {
  const std::string text = json.dump(indent, ' ', false, Json::error_handler_t::replace);
  const std::string opening = fmt::format("\"{}", kBarePrefix);
  std::string out;
  size_t copied = 0;
  for (size_t at = text.find(opening); at != std::string::npos; at = text.find(opening, at + 1)) {
    const size_t word = at + opening.size();
    const size_t end = text.find('"', word);
    if (std::ranges::find(kBareWords, std::string_view(text).substr(word, end - word)) == kBareWords.end()) continue;
    out.append(text, copied, at - copied + (strict ? 1 : 0)).append(text, word, end - word);
    copied = end + (strict ? 0 : 1);
  }
  return out.append(text, copied);
}

}  // namespace

std::string dump_json(const Json& json, bool strict) { return with_bare_words(json, -1, strict); }

std::string json_file_text(const Json& json) { return with_bare_words(json, 2, false) + "\n"; }

std::string_view bare_word(const Json& json) {
  if (!json.is_string() || !to_text(json).starts_with(kBarePrefix)) return {};
  return std::string_view(to_text(json)).substr(kBarePrefix.size());
}

void add_member(Json& object, std::string key, Json value) {
  if (object.is_null()) object = Json::object();
  object.get_ref<Json::object_t&>().emplace_back(std::move(key), std::move(value));
}

const Json& member_or_null(const Json& json, std::string_view key) {
  static const Json null;
  if (!json.is_object()) return null;
  for (const auto& [name, value] : to_object(json)) {
    if (name == key) return value;
  }
  return null;
}

int64_t to_integer(const Json& json) {
  if (!json.is_number_integer()) fail_type(json, "an integer of at most 64 bits");
  if (json.is_number_unsigned() && json.get<uint64_t>() > INT64_MAX)
    fail_invalid("the size {} overflows", json.get<uint64_t>());
  return json.get<int64_t>();
}

std::vector<int64_t> to_integers(const Json& json) {
  std::vector<int64_t> values;
  for (const Json& item : to_array(json)) values.push_back(to_integer(item));
  return values;
}

int64_t integer_at(const Json& object, const std::string& key) {
  return in_context(printable(key), [&] { return to_integer(object.at(key)); });
}

double number_at(const Json& object, const std::string& key) {
  const Json& json = object.at(key);
  if (!json.is_number()) in_context(printable(key), [&] { fail_type(json, "a number"); });
  return json.get<double>();
}

const std::string& to_text(const Json& json) {
  if (!json.is_string()) fail_type(json, "a string");
  return json.get_ref<const std::string&>();
}

const Json::array_t& to_array(const Json& json) {
  if (!json.is_array()) fail_type(json, "a list");
  return json.get_ref<const Json::array_t&>();
}

const Json::object_t& to_object(const Json& json) {
  if (!json.is_object()) fail_type(json, "an object");
  return json.get_ref<const Json::object_t&>();
}

}  // namespace pt2kit
