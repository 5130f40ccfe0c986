#pragma once

#include "formats/channel/records.h"
#include "formats/store/store.h"

namespace pt2kit {

/// A channel as one operation reads it. It looks for the newest version and the newest prune once, when first asked.
/// One thread calls it.
class Channel {
 public:
  /// Null if there is no channel at the place.
  static std::shared_ptr<Channel> find(const Place& place, const std::shared_ptr<Transfers>& transfers);
  Channel(Place place, std::string marker, std::shared_ptr<Transfers> transfers);

  std::string name() const { return place_.name(); }
  const std::string& id() const { return id_; }
  const std::string& marker() const { return marker_; }
  Store& store() const { return *place_.store; }
  /// The store's key for one of the channel's.
  std::string key_of(std::string_view key) const { return key_below(place_.key, key); }
  Transfers& transfers() const { return *transfers_; }

  /// Nothing before the first publish has finished.
  const std::optional<LogEntry>& newest();
  /// The newest, or with a text that version. Fails unless it is still kept.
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
  /// The manifest of an entry's own snapshot, or of the one that the newest prune folded for it.
  std::optional<StoredObject> snapshot_of(const LogEntry& entry);

  /// A record of this channel, or nothing. Any thread may call these two.
  std::optional<Record> read_record(const std::string& key) const;
  /// Fails unless it is there, at its size. Its bytes are not yet checked.
  Bytes open_object(const std::string& name, uint64_t size) const;

  /// What a replica records to say that it is this entry's version.
  std::string mark_of(const LogEntry& entry) const;
  /// The number in a mark of this channel.
  std::optional<uint64_t> number_in(const std::string& mark) const;

 private:
  template <typename Kind>
  std::optional<Kind> find_numbered(const std::string& key, uint64_t number) const;
  [[noreturn]] void fail_missing(const std::string& key) const;
  uint64_t last_listed(const std::string& folder) const;
  uint64_t hinted_number() const;

  Place place_;
  std::string marker_;
  std::string id_;
  std::shared_ptr<Transfers> transfers_;
  bool knows_newest_ = false;
  std::optional<LogEntry> newest_;
  std::optional<PruneRecord> newest_prune_;
};

}  // namespace pt2kit
