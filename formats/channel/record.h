#pragma once

#include <map>
#include <optional>
#include <string>
#include "formats/io/json.h"
#include "formats/support/clock.h"

namespace pt2kit {

// What all the small files of a channel share. man/pt2-formats.5.md is their specification.

inline const std::string kChannelMarkerKey = "pt2-channel.json";
inline const std::string kObjectsFolder = "objects";
constexpr uint64_t kChannelRecordBytes = 64 << 10;
constexpr uint64_t kVersionBytes = 1024;

/// A record's members, its whole text, and the hash that it begins with.
struct Record {
  Json members;
  std::string hash;
  std::string text;

  /// Fails if the text is damaged or of a newer format.
  static Record parse(std::string text, std::string_view name);
  static std::string text_of(const Json& members);

  bool is_of_format_1() const { return member_or_null(members, "format_version") == 1; }
};

struct StoredObject {
  std::string name;  // The object's name in the folder of objects.
  uint64_t size = 0;
  std::string sha256;
  /// If the object lists the parts that some ranks wrote, this is the size of those parts. Otherwise it is 0.
  uint64_t part_bytes = 0;

  uint64_t total_bytes() const { return size + part_bytes; }
  /// Reads a reference, which may be null.
  static std::optional<StoredObject> from(const Json& json);
  static Json json_of(const std::optional<StoredObject>& object);
  /// The part of an object's name before the first dot, which all objects of one batch share.
  static std::string batch_of(const std::string& name) { return name.substr(0, name.find('.')); }
};

/// What a user says of a version, or of a tag's move.
using Meta = std::map<std::string, std::string>;

/// Fails unless a name that a user gave is UTF-8 of at most `most_bytes`, with no null character.
void check_name_text(std::string_view what, const std::string& text, uint64_t most_bytes);
void check_meta(const Meta& meta);
/// The member "object". Fails unless an object may have that name.
std::string object_name_in(const Json& json);

// Each of the next functions reads a member, and fails if it is not what a record may hold.
uint64_t count_at(const Json& object, const std::string& key);
std::string name_at(const Json& object, const std::string& key);
Time time_at(const Json& object, const std::string& key = "time");
Meta meta_in(const Json& object);

}  // namespace pt2kit
