#pragma once

#include "formats/channel/records.h"
#include "formats/store/store.h"

namespace pt2kit {

/// Runs `work`, and returns the message if it finds something damaged or missing. Any other failure passes through.
template <typename Work>
std::optional<std::string> damage_in(const Work& work) {
  try {
    work();
    return std::nullopt;
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::damaged) throw;
    return error.what();
  }
}

/// Picks a record apart. A record with a sound checksum and the wrong members is damaged all the same.
template <typename Work>
auto reading_record(const std::string& name, const Work& work) {
  try {
    return reading_json(name + " is damaged", work);
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::invalid) throw;
    fail_damaged("{}", error.what());
  }
}

/// Where one of a channel's logs ends.
template <typename Kind>
struct LogEnd {
  uint64_t number = 0;       // The last number that is taken.
  std::optional<Kind> last;  // The last record that is sound.
  /// Why the record with that number cannot be read, if it cannot.
  std::optional<std::string> damage;

  /// The record at the end, or nothing if the log is empty. Fails if that record is damaged.
  const std::optional<Kind>& sound() const {
    if (damage) fail_damaged("{}", *damage);
    return last;
  }
};

/// The records and objects of one channel. It remembers nothing, so any thread may use it.
class RecordStore {
 public:
  RecordStore(StoreAddress address, std::string marker, std::shared_ptr<Transfers> transfers);

  std::string name() const { return address_.name(); }
  const std::string& id() const { return id_; }
  const std::string& marker() const { return marker_; }
  Store& store() const { return *address_.store; }
  Transfers& transfers() const { return *transfers_; }
  /// Turns a key inside the channel into a key of the store.
  std::string key_of(std::string_view key) const { return key_below(address_.key, key); }
  std::string name_of_file(std::string_view key) const { return store().name_of(key_of(key)); }

  /// Reads a record of this channel, if it exists.
  std::optional<Record> read_record(const std::string& key) const;
  /// The text of a record of this channel.
  std::string text_of(Json members) const;
  /// Like `Job::for_each`, for tasks that each call the store.
  void for_each(size_t count, const std::function<void(size_t)>& task) const {
    transfers().for_each(count, store().calls_at_once(), task);
  }
  /// Fails as damaged unless a file of the channel exists and has this size.
  void check_present(const std::string& key, uint64_t size) const {
    store().check_size(key_of(key), store().size_of(key_of(key)), size);
  }
  /// Opens a file of the channel, whose bytes the caller must check. A read may be the first to find it missing.
  Bytes open_file(const std::string& key, uint64_t size) const { return store().open_hashed(key_of(key), size); }
  Bytes open_object(const std::string& name, uint64_t size) const {
    return open_file(key_below(kObjectsFolder, name), size);
  }
  /// Reads and checks an object that is JSON.
  Json read_document(const StoredObject& object) const;
  /// The packed deltas that an entry's `delta` stands for: the object itself, or the parts that it lists.
  std::vector<StoredObject> packed_deltas_of(const StoredObject& delta) const;

  /// Reads a record of a log, and fails unless it is there.
  template <typename Kind>
  Kind read(uint64_t number) const;
  /// Where a log's hint says that the log ends.
  template <typename Kind>
  LogEnd<Kind> hinted_end() const;
  /// Finds the end of a log, from its hint. With a current hint that takes one more request.
  template <typename Kind>
  LogEnd<Kind> find_end(LogEnd<Kind> end) const;
  /// The last number that a listing of a log shows, or 0.
  uint64_t last_listed(const std::string& folder) const;
  /// The last number after `known` whose key is taken, or else `known`. `text` gets that record's text.
  uint64_t probe_after(uint64_t known, const std::function<std::string(uint64_t)>& key_for,
                       std::optional<std::string>& text) const;
  Record parse(const std::string& key, std::string text) const;

 private:
  template <typename Kind>
  Kind parse_numbered(uint64_t number, std::optional<std::string> text) const;
  std::optional<std::string> read_text(const std::string& key) const;
  [[noreturn]] void fail_missing(const std::string& key) const;

  StoreAddress address_;
  std::string marker_;
  std::string id_;
  std::shared_ptr<Transfers> transfers_;
};

}  // namespace pt2kit
