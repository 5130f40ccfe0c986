#pragma once

#include <map>

#include "formats/pt2/archive.h"
#include "lib/sink/part_writer.h"
#include "pt2kit/changes.h"

namespace pt2kit {

using StorageEdits = std::map<size_t, std::vector<ViewEdit>>;

/// The entries of a new archive. It starts as the old one with its storages edited where they lie.
class ArchiveDraft {
 public:
  ArchiveDraft(const Archive& archive, StorageEdits edits, ChangeReport& report);

  bool has(const std::string& name) const { return index_.contains(name); }
  /// Replaces an entry in its place, or adds one at the end.
  void put(const std::string& name, std::string content);
  void put(const std::string& name, const std::vector<Bytes>& parts);
  /// Makes an entry of one of the archive's storages, edits and all.
  void put_storage(const std::string& name, size_t storage);
  void rename(const std::string& from, const std::string& to);
  void remove(const std::string& name);

  /// Writes the zip and returns its size. With no file it only runs the edits.
  uint64_t write(const OutputFile* file, Job& job);

  std::string top;
  ArchiveNotes notes;

 private:
  void put_run(const std::string& name, PartRun run);
  PartRun edited_entry(size_t entry, const std::vector<size_t>& storages) const;

  const Archive& archive_;
  StorageEdits edits_;
  std::vector<std::pair<std::string, std::optional<PartRun>>> entries_;  // A removed one has no run.
  std::unordered_map<std::string, size_t> index_;
};

}  // namespace pt2kit
