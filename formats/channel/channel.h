#pragma once

#include "formats/channel/records.h"
#include "formats/store/store.h"

namespace pt2kit {

/// A channel as one operation reads it. The newest version and the newest prune are looked up once, on first use. Only
/// one thread may use a channel.
class Channel {
 public:
  /// Opens the channel at an address. Returns null if there is none.
  static std::shared_ptr<Channel> find(const StoreAddress& address, const std::shared_ptr<Transfers>& transfers);
  Channel(StoreAddress address, std::string marker, std::shared_ptr<Transfers> transfers);

  std::string name() const { return address_.name(); }
  const std::string& id() const { return id_; }
  const std::string& marker() const { return marker_; }
  Store& store() const { return *address_.store; }
  /// Turns a key inside the channel into a key of the store.
  std::string key_of(std::string_view key) const { return key_below(address_.key, key); }
  Transfers& transfers() const { return *transfers_; }

  /// The newest entry, or nothing before the first publish has finished.
  const std::optional<LogEntry>& newest();
  /// The entry of the version that `text` names, or the newest entry. Fails if that version was pruned.
  LogEntry version(const std::optional<std::string>& text);
  /// The number of a version, even of one that was pruned.
  std::optional<uint64_t> number_of(const std::string& version);
  LogEntry entry(uint64_t number) const;
  /// The entries from `first` to `last`, each checked to follow the one before.
  std::vector<LogEntry> entries(uint64_t first, uint64_t last) const;

  /// Fails if a listing shows records beyond one that is missing.
  void check_no_gap();

  const PruneRecord& newest_prune();
  PruneRecord prune(uint64_t number) const;
  /// The entry whose snapshot a version is built from.
  uint64_t base_of(const LogEntry& entry);
  /// The manifest of an entry's own snapshot, or of the snapshot that the newest prune wrote for the entry.
  std::optional<StoredObject> snapshot_of(const LogEntry& entry);

  /// Reads a record of this channel, if it exists. Any thread may call `read_record` and `open_object`.
  std::optional<Record> read_record(const std::string& key) const;
  /// Opens an object, and fails unless it exists and has this size. Its bytes are not checked yet.
  Bytes open_object(const std::string& name, uint64_t size) const;

  /// The text that a replica records to say that it holds this entry's version.
  std::string entry_id_of(const LogEntry& entry) const;
  /// The entry's number in an id from `entry_id_of`. Returns nothing for an id of another channel.
  std::optional<uint64_t> number_in(const std::string& entry_id) const;

 private:
  template <typename Kind>
  std::optional<Kind> find_numbered(const std::string& key, uint64_t number) const;
  [[noreturn]] void fail_missing(const std::string& key) const;
  uint64_t last_listed(const std::string& folder) const;
  uint64_t hinted_number() const;

  StoreAddress address_;
  std::string marker_;
  std::string id_;
  std::shared_ptr<Transfers> transfers_;
  bool knows_newest_ = false;
  std::optional<LogEntry> newest_;
  std::optional<PruneRecord> newest_prune_;
};

}  // namespace pt2kit
