#pragma once

#include <optional>
#include <string>
#include <vector>
#include "formats/checkpoint/merged_adapters.h"
#include "formats/io/json.h"
#include "formats/support/clock.h"

namespace pt2kit {

// The small files of a channel. man/pt2-formats.5.md is their specification.

inline const std::string kChannelMarkerKey = "pt2-channel.json";
inline const std::string kHintKey = "latest.json";
inline const std::string kObjectsFolder = "objects";
constexpr uint64_t kChannelRecordBytes = 64 << 10;
constexpr uint64_t kVersionBytes = 1024;
/// The most deltas that a reader follows at once. A publisher writes a snapshot before a chain gets longer.
constexpr uint64_t kLongestChain = 1000;

std::string entry_key(uint64_t number);
std::string prune_key(uint64_t number);
std::string name_key(const std::string& version);

/// A record's members, and the hash that it begins with.
struct Record {
  Json members;
  std::string hash;

  /// Fails if the text is damaged or of a newer format.
  static Record parse(std::string_view text, std::string_view name);
  static std::string text_of(const Json& members);
};

struct StoredObject {
  std::string name;  // The object's name in the folder of objects.
  uint64_t size = 0;
  std::string sha256;

  /// The part of an object's name before the first dot, which all objects of one batch share.
  static std::string batch_of(const std::string& name) { return name.substr(0, name.find('.')); }
};

struct LogEntry {
  uint64_t number = 0;  // Entries count from 1.
  std::string parent;   // The hash of the entry before.
  std::string version;
  Time time = 0;
  std::optional<StoredObject> delta = {};
  std::optional<StoredObject> snapshot = {};  // The manifest of the entry's snapshot.
  uint64_t snapshot_at = 0;                   // The last entry, up to this one, that has a snapshot.
  uint64_t snapshot_bytes = 0;                // Of that snapshot's files.
  uint64_t delta_bytes = 0;                   // Of all deltas up to this one.
  /// The entry whose weights this entry's change began from, if that is not the entry before.
  std::optional<uint64_t> reverts_to = {};
  MergedAdapters adapters = {};
  std::string hash = {};

  static LogEntry from(const Record& record);
  Json members() const;
};

/// Says that the versions before `first` are given up.
struct PruneRecord {
  uint64_t number = 0;  // Prunes count from 1. The number is 0 if the channel was never pruned.
  uint64_t first = 1;
  std::string first_hash = {};
  Time time = 0;
  std::optional<StoredObject> snapshot = {};  // A snapshot of `first`, unless that entry has its own.

  static PruneRecord from(const Record& record);
  Json members() const;
};

/// Reads a member that must be a whole number from 0 up.
uint64_t count_at(const Json& object, const std::string& key);

}  // namespace pt2kit
