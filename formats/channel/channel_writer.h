#pragma once

#include "formats/channel/channel.h"

namespace pt2kit {

/// Opens the channel at an address, and makes one if nothing is there.
std::shared_ptr<Channel> make_channel(const StoreAddress& address, const std::shared_ptr<Transfers>& transfers);

/// The objects of one attempt to add an entry or a prune, and the write that decides the attempt. The objects are
/// removed again unless that write succeeds, or may have succeeded.
class Batch {
 public:
  enum class Kind : uint8_t { entry, prune };

  /// Begins a batch for the entry or prune of this number, after testing the store's conditional writes.
  Batch(Channel& channel, Kind kind, uint64_t number);
  Batch(const Batch&) = delete;
  Batch& operator=(const Batch&) = delete;
  ~Batch();

  /// The kind and number of the batch that an object's name shows, if pt2kit named the object.
  static std::optional<std::pair<Kind, uint64_t>> slot_of(const std::string& object);

  std::string object_name(std::string_view suffix) const { return name_ + "." + std::string(suffix); }
  std::unique_ptr<OutputFile> begin(const std::string& object) const;
  void finish(const std::string& object, OutputFile& file);
  uint64_t bytes_written() const { return bytes_written_; }

  /// Writes the entry and sets its hash. Returns false if another writer took the number first.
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
