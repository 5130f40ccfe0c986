#include "formats/channel/record.h"

#include "formats/io/sha256.h"
#include "formats/support/fail.h"
#include "formats/support/text.h"

namespace pt2kit {
namespace {

constexpr int64_t kChannelFormat = 2;
constexpr std::string_view kHashOpening = R"({"sha256":")";
constexpr size_t kHashedFrom = kHashOpening.size() + 64 + 2;

}  // namespace

Record Record::parse(std::string text, std::string_view name) {
  Json members = text.starts_with('{') && text.size() <= kChannelRecordBytes
                     ? Json::parse(
                           text, [](int depth, Json::parse_event_t, Json&) { return depth < 8; }, false)
                     : Json();
  std::string hash = sha256_of(as_bytes(std::string_view(text).substr(std::min(kHashedFrom, text.size()))));
  if (!members.is_object() || !text.starts_with(fmt::format(R"({}{}",)", kHashOpening, hash)))
    fail_damaged("{} is damaged: {}", name,
                 text.starts_with('<') ? "it is HTML or XML, perhaps a server's error page"
                                       : "it does not match the checksum that it should begin with");
  if (const Json& format = member_or_null(members, "format_version");
      format.is_number_integer() && format > kChannelFormat)
    fail_invalid("{}: channel format {} is newer than this pt2kit knows; upgrade pt2kit", name, format.dump());
  return {std::move(members), std::move(hash), std::move(text)};
}

std::string Record::text_of(const Json& members) {
  const std::string rest =
      fmt::format(R"("format_version":{},{})", kChannelFormat, dump_json(members).substr(1)) + "\n";
  return fmt::format(R"({}{}",{})", kHashOpening, sha256_of(as_bytes(rest)), rest);
}

std::string object_name_in(const Json& json) {
  const std::string& name = to_text(json.at("object"));
  if (name.empty() || name.starts_with('.') ||
      name.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789-.") != std::string::npos)
    fail_damaged("{} is not a name that an object may have", printable(name));
  return name;
}

std::optional<StoredObject> StoredObject::from(const Json& json) {
  if (json.is_null()) return std::nullopt;
  return StoredObject{object_name_in(json), count_at(json, "size"), to_text(json.at("sha256")),
                      json.contains("part_bytes") ? count_at(json, "part_bytes") : 0};
}

Json StoredObject::json_of(const std::optional<StoredObject>& object) {
  if (!object) return {};
  Json json = {{"object", object->name}, {"size", object->size}, {"sha256", object->sha256}};
  if (object->part_bytes > 0) json["part_bytes"] = object->part_bytes;
  return json;
}

void check_name_text(std::string_view what, const std::string& text, uint64_t most_bytes) {
  if (text.size() > most_bytes || text.find('\0') != std::string::npos || !is_utf8(text))
    fail_usage("{} is UTF-8 text of at most {} bytes, with no null character", what, most_bytes);
}

void check_meta(const Meta& meta) {
  constexpr uint64_t kMostBytes = 8192;
  for (const auto& [key, value] : meta) {
    if (key.empty()) fail_usage("a key of --meta is empty");
    for (const std::string* text : {&key, &value}) check_name_text("each key and value of --meta", *text, kMostBytes);
  }
  if (dump_json(meta).size() > kMostBytes) fail_usage("--meta takes at most {} bytes in all, as JSON", kMostBytes);
}

uint64_t count_at(const Json& object, const std::string& key) {
  const int64_t count = integer_at(object, key);
  if (count < 0) fail_damaged("its {} is negative", key);
  return static_cast<uint64_t>(count);
}

std::string name_at(const Json& object, const std::string& key) {
  const std::string& text = to_text(object.at(key));
  if (text.size() > kVersionBytes || text.find('\0') != std::string::npos)
    fail_damaged("its {} is too long, or has a null character", key);
  return text;
}

Time time_at(const Json& object, const std::string& key) {
  const auto time = parse_time(to_text(object.at(key)));
  if (!time || *time < 0) fail_damaged("its {} is no time", key);
  return *time;
}

Meta meta_in(const Json& object) {
  Meta meta;
  for (const auto& [key, value] : member_or_null(object, "meta").items()) meta.emplace(key, to_text(value));
  return meta;
}

}  // namespace pt2kit
