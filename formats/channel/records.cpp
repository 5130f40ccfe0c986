#include "formats/channel/records.h"

#include "formats/io/sha256.h"
#include "formats/support/fail.h"

namespace pt2kit {
namespace {

constexpr int64_t kChannelFormat = 1;
constexpr std::string_view kHashOpening = R"({"sha256":")";
constexpr size_t kHashedFrom = kHashOpening.size() + 64 + 2;

std::optional<StoredObject> object_from(const Json& json) {
  if (json.is_null()) return std::nullopt;
  StoredObject object{to_text(json.at("object")), count_at(json, "size"), to_text(json.at("sha256"))};
  if (object.name.empty() || object.name.starts_with('.') ||
      object.name.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789-.") != std::string::npos)
    fail_damaged("{} is not a name that an object may have", printable(object.name));
  return object;
}

Json json_of(const std::optional<StoredObject>& object) {
  return object ? Json{{"object", object->name}, {"size", object->size}, {"sha256", object->sha256}} : Json();
}

Time time_at(const Json& object) {
  const auto time = parse_time(to_text(object.at("time")));
  if (!time || *time < 0) fail_damaged("its time is not one");
  return *time;
}

}  // namespace

std::string entry_key(uint64_t number) { return fmt::format("log/{:010}.json", number); }
std::string prune_key(uint64_t number) { return fmt::format("prunes/{:010}.json", number); }
std::string name_key(const std::string& version) { return fmt::format("names/{}.json", sha256_of(as_bytes(version))); }

uint64_t count_at(const Json& object, const std::string& key) {
  const int64_t count = integer_at(object, key);
  if (count < 0) fail_damaged("its {} is negative", key);
  return static_cast<uint64_t>(count);
}

Record Record::parse(std::string_view text, std::string_view name) {
  const Json members = text.starts_with('{') && text.size() <= kChannelRecordBytes
                           ? Json::parse(
                                 text, [](int depth, Json::parse_event_t, Json&) { return depth < 8; }, false)
                           : Json();
  if (const Json& format = member_or_null(members, "format_version");
      format.is_number_integer() && format > kChannelFormat)
    fail_invalid("{}: channel format {} is newer than this pt2kit knows; upgrade pt2kit", name, format.dump());
  const std::string hash = sha256_of(as_bytes(text.substr(std::min(kHashedFrom, text.size()))));
  if (!members.is_object() || !text.starts_with(fmt::format(R"({}{}",)", kHashOpening, hash)))
    fail_damaged("{} is damaged: {}", name,
                 text.starts_with('<') ? "it is HTML or XML, perhaps a server's error page"
                                       : "it does not match the checksum that it should begin with");
  return {members, hash};
}

std::string Record::text_of(const Json& members) {
  const std::string rest =
      fmt::format(R"("format_version":{},{})", kChannelFormat, dump_json(members).substr(1)) + "\n";
  return fmt::format(R"({}{}",{})", kHashOpening, sha256_of(as_bytes(rest)), rest);
}

LogEntry LogEntry::from(const Record& record) {
  const Json& json = record.members;
  const LogEntry entry{
      .number = count_at(json, "number"),
      .parent = to_text(json.at("parent")),
      .version = to_text(json.at("version")),
      .time = time_at(json),
      .delta = object_from(json.at("delta")),
      .snapshot = object_from(json.at("snapshot")),
      .snapshot_at = count_at(json, "snapshot_at"),
      .snapshot_bytes = count_at(json, "snapshot_bytes"),
      .delta_bytes = count_at(json, "delta_bytes"),
      .reverts_to = json.contains("reverts_to") ? std::optional(count_at(json, "reverts_to")) : std::nullopt,
      .adapters = MergedAdapters::from(member_or_null(json, "adapters")),
      .hash = record.hash};
  if (entry.delta.has_value() != (entry.number > 1) ||
      entry.snapshot.has_value() != (entry.snapshot_at == entry.number) || entry.snapshot_at == 0 ||
      entry.snapshot_at > entry.number ||
      (entry.reverts_to && (entry.reverts_to == 0U || entry.reverts_to >= entry.number)) ||
      entry.version.size() > kVersionBytes || entry.version.find('\0') != std::string::npos)
    fail_damaged("its members contradict each other");
  return entry;
}

Json LogEntry::members() const {
  Json json = {{"number", number},           {"parent", parent},
               {"version", version},         {"time", time_text(time)},
               {"delta", json_of(delta)},    {"snapshot", json_of(snapshot)},
               {"snapshot_at", snapshot_at}, {"snapshot_bytes", snapshot_bytes},
               {"delta_bytes", delta_bytes}};
  if (reverts_to) json["reverts_to"] = *reverts_to;
  if (!adapters.empty()) json["adapters"] = adapters.json();
  return json;
}

PruneRecord PruneRecord::from(const Record& record) {
  const Json& json = record.members;
  return {.number = count_at(json, "number"),
          .first = count_at(json, "first"),
          .first_hash = to_text(json.at("first_hash")),
          .time = time_at(json),
          .snapshot = object_from(json.at("snapshot"))};
}

Json PruneRecord::members() const {
  return {{"number", number},
          {"first", first},
          {"first_hash", first_hash},
          {"time", time_text(time)},
          {"snapshot", json_of(snapshot)}};
}

}  // namespace pt2kit
