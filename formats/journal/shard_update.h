#pragma once

#include <optional>
#include "formats/checkpoint/safetensors.h"
#include "formats/checkpoint/version_file.h"
#include "formats/journal/recovery.h"

namespace pt2kit {

/// Makes a change to several safetensors files all or nothing. Each file is unreadable from before the first write
/// until after the last, and the first file's mark says which way a recovery goes.
struct ShardUpdate {
  struct Shard {
    std::string name;  // The file's name below the folder of the leading file.
    uint64_t size = 0;
  };

  Path lead;
  std::vector<Shard> shards;           // Those that change. The journal numbers them in this order.
  std::optional<VersionFile> version;  // The version file of the result.

  /// The other files that change, by name, and whether each has new content or is removed. New content waits at
  /// `staged_path` from before the journal appears.
  std::map<std::string, bool> replaced = {};

  Path staged_path(const std::string& name) const { return parent_folder(lead) / (name + ".pt2-next"); }
  void remove_staged_files() const;
  /// The text that describes this update in the journal.
  std::string description() const;
  File open(size_t shard) const;

  void begin() const;
  /// Passes the point of no return. Call it once every write has been synced.
  void decide() const;
  /// Replaces the other files, records the version, and makes the files readable again.
  void complete() const;
  static Recovery recover(const Path& lead, const Journal& journal);

 private:
  /// A shard's mark. A file that is gone or has another size counts as `whole`, since the update may no longer write to
  /// it.
  HeaderMark mark_of(size_t shard) const;
  void set_mark(size_t shard, HeaderMark mark) const;
  void clear_marks() const;
  void replace_files() const;
  void roll_back(const Journal& journal) const;
};

}  // namespace pt2kit
