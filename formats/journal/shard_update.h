#pragma once

#include <optional>
#include "formats/checkpoint/safetensors.h"
#include "formats/checkpoint/version_file.h"
#include "formats/journal/recovery.h"

namespace pt2kit {

/// The steps that make a change to several safetensors files all or nothing. Each file is unreadable from before the
/// first write until after the last, and the first file's mark says which way a recovery goes.
struct ShardUpdate {
  struct Shard {
    std::string name;  // Below the folder of the leading file.
    uint64_t size = 0;
  };

  Path lead;
  std::vector<Shard> shards;           // Those that change. The journal numbers them in this order.
  std::optional<VersionFile> version;  // Of the result.

  /// For the journal.
  std::string description() const;
  File open(size_t shard) const;

  void begin() const;
  /// The point of no return. Call it once every write has been synced.
  void decide() const;
  /// Records the version, and makes the files readable again.
  void complete() const;
  static Recovery recover(const Path& lead, const Journal& journal);

 private:
  /// `whole` for a file that is gone or has another size, since it is then no longer ours to write.
  HeaderMark mark_of(size_t shard) const;
  void set_mark(size_t shard, HeaderMark mark) const;
  void clear_marks() const;
  void roll_back(const Journal& journal) const;
};

}  // namespace pt2kit
