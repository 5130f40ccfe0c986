#pragma once

#include "formats/channel/channel.h"

namespace pt2kit {

/// The channel at a place, which is made if nothing is there.
std::shared_ptr<Channel> make_channel(const Place& place, const std::shared_ptr<Transfers>& transfers);

/// The objects of one try to add an entry or a prune, and the write that decides it. Unless that succeeds, or may have,
/// they are removed again.
class Batch {
 public:
  enum class Kind : uint8_t { entry, prune };

  /// For the entry or prune of this number. It first tests the store's conditional writes.
  Batch(Channel& channel, Kind kind, uint64_t number);
  Batch(const Batch&) = delete;
  Batch& operator=(const Batch&) = delete;
  ~Batch();

  /// What the object's name says of its batch, if it is one of ours.
  static std::optional<std::pair<Kind, uint64_t>> slot_of(const std::string& object);

  std::string object_name(std::string_view suffix) const { return name_ + "." + std::string(suffix); }
  std::unique_ptr<OutputFile> begin(const std::string& object) const;
  void finish(const std::string& object, OutputFile& file);
  uint64_t bytes_written() const { return bytes_written_; }

  /// False if another writer took the number first. It sets the entry's hash.
  bool commit(LogEntry& entry, std::vector<std::string>& warnings);
  bool commit(const PruneRecord& prune);

 private:
  std::string text_of(Json members) const;
  bool decide(const std::string& key, const std::string& text);
  std::string name_record(const LogEntry& entry) const;

  Channel& channel_;
  std::string name_;
  std::vector<std::string> objects_;
  uint64_t bytes_written_ = 0;
};

/// Waits a random moment after a lost race, and fails once too many were lost.
void back_off(const std::string& channel, unsigned lost, const Job& job);

}  // namespace pt2kit
