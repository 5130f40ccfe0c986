#pragma once

#include <string>
#include <string_view>
#include "formats/support/json_value.h"

#include "formats/io/bytes.h"
#include "formats/support/fail.h"

namespace pt2kit {

class JsonStream;

/// Parses in linear time. Accepts a byte order mark and Python's bare NaN and Infinity; refuses repeated keys.
Json parse_json(std::string_view text, std::string_view name);
Json read_json(const ByteSource& bytes);
/// Parses the stream's next value.
Json read_json(JsonStream& stream);

/// Compact text in which Python's bare NaN and Infinity come back as they were read, or for a `strict` parser as
/// strings.
std::string dump_json(const Json& json, bool strict = false);
/// Like `dump_json`, indented as the text of a file that people read.
std::string json_file_text(const Json& json);

/// The bare word that `parse_json` read here, or "" if this is any other value.
std::string_view bare_word(const Json& json);

/// Adds a key that the caller knows to be new.
void add_member(Json& object, std::string key, Json value);

/// The member, or null if `json` is no object or lacks it.
const Json& member_or_null(const Json& json, std::string_view key);

// These accessors are strict. nlohmann's own would truncate 1.5, and iterate over a scalar as if it were a list.
int64_t to_integer(const Json& json);
std::vector<int64_t> to_integers(const Json& json);
const std::string& to_text(const Json& json);
// The next functions name the key in their errors.
int64_t integer_at(const Json& object, const std::string& key);
double number_at(const Json& object, const std::string& key);
const Json::array_t& to_array(const Json& json);
const Json::object_t& to_object(const Json& json);

/// Runs `work`, which picks a parsed document apart, and blames `name` for a missing key or a wrong type.
template <typename Work>
auto reading_json(std::string_view name, Work&& work) {
  return in_context(name, [&] {
    try {
      return work();
    } catch (const Json::exception& error) {
      const std::string_view what = error.what();
      fail_invalid("unexpected content: {}", what.substr(what.find("] ") + 2));
    }
  });
}

}  // namespace pt2kit
