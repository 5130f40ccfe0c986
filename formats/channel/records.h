#pragma once

#include <vector>
#include "formats/channel/record.h"
#include "formats/checkpoint/merged_adapters.h"

namespace pt2kit {

// The records of a channel's three logs. Each log has records that are numbered from 1 and created only if absent, and
// a hint, which is a copy of a late record.

/// The most deltas that lead from a snapshot to a version. A publisher writes a snapshot before a chain gets longer.
constexpr uint64_t kLongestChain = 1000;
constexpr uint64_t kMostTags = 128;
constexpr uint64_t kTagBytes = 128;

template <typename Kind>
std::string key_of_record(uint64_t number) {
  return fmt::format("{}/{:010}.json", Kind::kFolder, number);
}

/// The key of the record that says which entry has a name. Each later use of the name has a record of its own.
std::string name_key(const std::string& version, uint64_t use = 1);

/// The bases of an entry, from some names of which any may be empty or repeated. Only the first few are kept.
std::vector<std::string> bases_for(const std::vector<std::string>& names);

struct LogEntry {
  static constexpr const char* kFolder = "log";
  static constexpr const char* kHintKey = "latest.json";

  uint64_t number = 0;
  std::string version = {};
  /// The versions that a delta may name as its base. The number of an entry that has no name is not among them.
  std::vector<std::string> bases = {};
  Time time = 0;
  Meta meta = {};

  uint64_t from = 0;        // The entry whose weights `delta` changes, or 0 if there is only a snapshot.
  std::string parent = {};  // The hash of that entry.
  std::optional<StoredObject> delta = {};
  std::optional<uint64_t> reverts_to = {};

  std::optional<StoredObject> snapshot = {};  // The manifest of the entry's snapshot.
  uint64_t snapshot_at = 0;                   // The nearest entry with a snapshot, by way of `from`.
  uint64_t snapshot_bytes = 0;                // The size of that snapshot's files.
  uint64_t depth = 0;                         // The number of entries on that way.
  uint64_t delta_bytes = 0;                   // The size of all deltas on the way back to an entry with no `from`.

  /// The manifest of the files that have changed since the snapshot, apart from the weights.
  std::optional<StoredObject> files = {};
  uint64_t files_at = 0;   // The entry that last changed those files, or 0 if none has.
  uint64_t graph_at = 0;   // The entry that last changed an archive's graph, or 0 if none has.
  std::string kind = {};   // "archive" or "checkpoint". An entry of format 1 leaves this and the dtype empty.
  std::string dtype = {};  // The dtype of most of the weights.
  MergedAdapters adapters = {};

  // The next members describe the record itself.
  std::string hash = {};
  std::string text = {};
  bool is_of_format_1 = false;

  static LogEntry read(const Record& record);
  Json members() const;
  /// A new entry that has the weights and the files of this one.
  LogEntry successor(uint64_t new_number) const;
};

/// Says that the versions before `first` are given up, unless a tag names them.
struct PruneRecord {
  static constexpr const char* kFolder = "prunes";
  static constexpr const char* kHintKey = "prunes/latest.json";

  /// A snapshot that a prune wrote for an entry that has none of its own.
  struct Snapshot {
    uint64_t entry = 0;
    std::string entry_hash;
    StoredObject manifest;
  };

  uint64_t number = 0;  // The number is 0 if the channel was never pruned.
  uint64_t first = 1;
  Time time = 0;
  std::vector<Snapshot> snapshots = {};  // The snapshots of this prune and of earlier ones.

  static PruneRecord read(const Record& record);
  Json members() const;
  /// The manifest of an entry's own snapshot, or of one that a prune wrote for it.
  std::optional<StoredObject> snapshot_of(const LogEntry& entry) const;
};

/// One move of a tag, and all the tags after it.
struct TagRecord {
  static constexpr const char* kFolder = "tags";
  static constexpr const char* kHintKey = "tags/latest.json";

  struct Tagged {
    uint64_t entry = 0;
    std::string entry_hash;
  };

  uint64_t number = 0;  // The number is 0 if the channel never had a tag.
  Time time = 0;
  std::string tag = {};
  Meta meta = {};
  std::map<std::string, Tagged> tags = {};

  static TagRecord read(const Record& record);
  Json members() const;
};

}  // namespace pt2kit
