#pragma once

#include "formats/channel/record_store.h"

namespace pt2kit {

/// A channel as one operation reads it. The end of each log is looked up once, on first use. Only one thread may call
/// the methods that are not const.
class Channel : public RecordStore {
 public:
  /// The last use of a version's name. Both numbers are 0 if the name was never used.
  struct NameUse {
    uint64_t use = 0;
    uint64_t entry = 0;
  };

  using RecordStore::RecordStore;
  /// Opens the channel at an address. Returns null if there is none.
  static std::shared_ptr<Channel> find(const StoreAddress& address, const std::shared_ptr<Transfers>& transfers);

  const LogEnd<LogEntry>& log_end();
  const LogEnd<PruneRecord>& prunes_end();
  const LogEnd<TagRecord>& tags_end();
  /// Saves looking up the log of a channel that has just been made.
  void take_log_as_empty() { log_end_.emplace(); }
  /// Has the ends of the logs looked up again.
  void forget_ends();
  /// The newest prune that can be read.
  PruneRecord newest_prune() { return prunes_end().last.value_or(PruneRecord()); }
  std::map<std::string, TagRecord::Tagged> tags() { return tags_end().sound().value_or(TagRecord()).tags; }

  /// The entry that a tag, a version's name or "#NUMBER" stands for, or with no text the newest entry. Fails if that
  /// version was pruned.
  LogEntry version(const std::optional<std::string>& text);
  /// The number of the newest entry that has a name, even if it was pruned.
  std::optional<uint64_t> number_of(const std::string& version);
  NameUse last_use_of(const std::string& version) const;
  /// What to call a new entry that is given no name: its number, or "#NUMBER" if that number is a version's name.
  std::string default_name(uint64_t number);
  /// Whether a text is the name of an entry, or its "#NUMBER".
  static bool is_called(const LogEntry& entry, const std::string& text);

  const LogEntry& entry(uint64_t number);
  /// Reads the entries from `first` to `last` together, so that `entry` has the sound ones at hand.
  void prefetch(uint64_t first, uint64_t last);
  /// Reads together what `version` needs for a text, and another entry, so that a remote store is waited for less
  /// often.
  void look_ahead(const std::optional<std::string>& text, std::optional<uint64_t> other);
  /// Takes an entry that is known to be this channel's, so that its record need not be read.
  void remember(const LogEntry& known) { entries_.emplace(known.number, known); }
  /// The entries that a prune keeps, oldest first: those that a tag names, and those from its `first` on. Their records
  /// are read ahead.
  std::vector<uint64_t> kept_numbers(const PruneRecord& prune);
  /// The entry whose weights an entry began from. The entries down to `floor` are likely to be wanted next.
  const LogEntry& source_of(const LogEntry& later, uint64_t floor);

  /// The text that a replica records to say that it holds this entry's version.
  std::string entry_id_of(const LogEntry& entry) const;
  /// The entry's number in an id from `entry_id_of`. Returns nothing for an id of another channel.
  std::optional<uint64_t> number_in(const std::string& entry_id) const;
  /// The entry that has an id. Returns null if that entry is lost, or is of another history.
  const LogEntry* find_entry(const std::string& entry_id);
  /// Fails as a conflict if the channel ends before the entry that has an id, and has gained nothing since that entry.
  void check_not_behind(const std::string& entry_id);

 private:
  void read_entry_during(std::optional<uint64_t> number, const std::function<void()>& work);
  const LogEntry& tagged_entry(const std::string& tag, const TagRecord::Tagged& tagged);

  std::optional<LogEnd<LogEntry>> log_end_;
  std::optional<LogEnd<PruneRecord>> prunes_end_;
  std::optional<LogEnd<TagRecord>> tags_end_;
  std::map<uint64_t, LogEntry> entries_;
};

}  // namespace pt2kit
