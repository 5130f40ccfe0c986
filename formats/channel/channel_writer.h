#pragma once

#include "formats/channel/channel.h"

namespace pt2kit {

/// Fails unless an address is empty, or has a channel already.
void check_channel_can_begin(const StoreAddress& address);
/// Opens the channel at an address, and makes one if nothing is there.
std::shared_ptr<Channel> make_channel(const StoreAddress& address, const std::shared_ptr<Transfers>& transfers);

/// Opens a channel for a writer, or returns null if there is none. If the marker is lost or damaged, the channel takes
/// the identity of its newest entry, and the first write stores the marker again.
std::shared_ptr<Channel> find_channel_to_write(const StoreAddress& address,
                                               const std::shared_ptr<Transfers>& transfers);

/// The objects of one attempt to add a record to a log, and the write that decides the attempt. The objects are removed
/// again unless that write succeeds, or may have succeeded.
class Batch {
 public:
  enum class Kind : uint8_t { entry, prune };

  /// Begins a batch for the entry or prune of this number. With no channel it is a dry run, which stores nothing.
  Batch(Channel* channel, Kind kind, uint64_t number);
  Batch(const Batch&) = delete;
  Batch& operator=(const Batch&) = delete;
  ~Batch();

  /// The kind and number of the batch that an object's name shows, if pt2kit named the object.
  static std::optional<std::pair<Kind, uint64_t>> slot_of(const std::string& object);

  bool is_dry_run() const { return channel_ == nullptr; }
  /// Whether the store takes `upload`, and goes on storing an object after that call or `finish` has returned.
  bool uploads_in_background() const { return !is_dry_run() && channel_->store().is_remote(); }
  std::string object_name(std::string_view suffix) const { return name_ + "." + std::string(suffix); }
  std::unique_ptr<OutputFile> begin(const std::string& object) const;
  void finish(const std::string& object, OutputFile& file);
  void upload(const std::string& object, const Bytes& content);
  /// Stores bytes that are ready, in any store.
  StoredObject store(const std::string& object, const Bytes& content);
  void wait_for_objects() const;
  /// Waits for the objects, and leaves them in the store for another batch's record.
  void hand_over();
  uint64_t bytes_written() const { return bytes_written_; }

  /// Writes the entry, and sets its hash and its text. Returns false if another writer took the number first.
  bool commit(LogEntry& entry, std::vector<std::string>& warnings);
  bool commit(const PruneRecord& prune);

 private:
  bool decide(const std::string& key, const std::string& text);

  Channel* channel_;
  std::string name_;
  std::vector<std::string> objects_;
  uint64_t bytes_written_ = 0;
};

/// Writes a move of a tag. Returns false if another writer took the number first.
bool commit_tag(Channel& channel, const TagRecord& move);

/// Waits a random moment after a lost race, and fails once too many were lost.
void back_off(const std::string& channel, unsigned lost, const Job& job);

}  // namespace pt2kit
