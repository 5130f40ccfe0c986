#pragma once

#include "formats/channel/route.h"
#include "lib/plan/plan.h"

namespace pt2kit {

/// The records and objects that a reader needs for one version. A publisher that keeps its own copy of the weights
/// reads none of them, so it checks them here, and does not build on a version that nobody can load.
class StoredVersion {
 public:
  /// Makes this the version of `entry`. Fails as damaged if the way to it cannot be read.
  void move_to(Channel& channel, const LogEntry& entry);
  /// Follows an entry that the publisher has just added, without reading anything, if it adds only a delta.
  /// `parts` are those that the delta lists.
  void advance(const Channel& channel, const LogEntry& entry, const std::vector<StoredObject>& parts);

  /// Takes only the files of a version whose weights cannot be read.
  void take_files(Snapshot files);

  /// Fails as damaged unless every part is there, with its size.
  void check_all_present(const Channel& channel) const;
  /// Reads the files that hold no weights, and keeps them. Then checks that the next few parts are there, and the
  /// hashes of the next MiB, so that the cost does not grow with the history. Fails as damaged if any of that fails.
  void check_some(const Channel& channel);

  /// The version's files, if it is a checkpoint.
  std::optional<TargetFolder> folder(const Channel& channel, const Target& weights) const;
  /// The files that were kept, which outlast their loss from the channel.
  std::map<std::string, Bytes> kept_files() const;

 private:
  /// Some bytes of a record or an object.
  struct Piece {
    std::string key;
    uint64_t file_size;
    uint64_t offset;
    uint64_t size;
    std::string sha256;
  };

  void add_object(const StoredObject& object);
  void add_delta(const Channel& channel, const StoredObject& delta);
  void add_record(const LogEntry& entry);
  void keep_small_files(const Channel& channel);
  void check_hashes(const Channel& channel, size_t most_pieces);

  std::string entry_id_;
  LogEntry last_;
  Snapshot files_;
  std::vector<std::pair<std::string, uint64_t>> parts_;  // The key and the size of each record and object.
  std::vector<Piece> pieces_;
  size_t next_part_ = 0;
  size_t next_piece_ = 0;
  std::map<std::string, std::pair<Snapshot::Member, Bytes>> kept_;
  bool has_read_files_ = false;
};

}  // namespace pt2kit
