#pragma once

#include "lib/sink/edited_entry.h"

namespace pt2kit {

/// The entries of a new archive. It starts as the old archive, with the plan's storages edited where they lie, and with
/// the plan's other entries and provenance.
class PendingArchive {
 public:
  PendingArchive(const Container& container, Plan& plan);

  bool has(const std::string& name) const { return index_.contains(name); }
  /// Replaces an entry where it is, or adds an entry at the end.
  void put(const std::string& name, std::string content);
  void put(const std::string& name, const std::vector<Bytes>& parts);
  /// Makes an entry of one of the plan's storages, edits and all.
  void put_storage(const std::string& name, size_t index);
  void rename(const std::string& from, const std::string& to);
  void remove(const std::string& name);

  /// Writes the zip and returns its size.
  uint64_t write(const OutputFile& file, Job& job);
  /// Runs the edits without writing anything.
  void run_edits(Job& job);

  std::string top;

 private:
  void put_content(const std::string& name, EntryContent content);

  const Container& container_;
  const Plan& plan_;
  StorageEdits edits_;
  std::vector<std::pair<std::string, std::optional<EntryContent>>> entries_;  // A removed entry has no content.
  std::unordered_map<std::string, size_t> index_;
};

}  // namespace pt2kit
