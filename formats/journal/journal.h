#pragma once

#include <functional>
#include <mutex>
#include "formats/io/output_file.h"

namespace pt2kit {

// The undo log of an in-place update. man/pt2-formats.5.md gives its layout and the order of writes.

/// The real path of an archive, or of a checkpoint's leading file, with ".pt2-journal" added.
Path journal_path(const Path& target);
void remove_journal(const Path& journal);

/// How an update changes the end of a zip. All zeros for a checkpoint.
struct JournalFrame {
  uint64_t old_size = 0;
  uint64_t old_end_offset = 0;  // The offset of the zip's old end signature.
  uint64_t new_size = 0;
  uint64_t new_end_offset = 0;
};

/// A journal appears whole and durable, or not at all. Threads may add to it at once.
class JournalWriter {
 public:
  explicit JournalWriter(const Path& path) : file_(path) {}

  /// Records the patch that brings back what a file, by its number, holds at `offset` now.
  void add(uint32_t file, uint64_t offset, std::string_view undo);
  /// Says which files a checkpoint's update changes. A journal has version 3 only if it replaces whole files, so that
  /// an earlier release can still recover every other update.
  void describe(std::string_view description, bool replaces_files);
  /// Publishes the journal with the permissions of `target`, because the journal holds some of that file's weights.
  void publish(const JournalFrame& frame, const struct stat& target);

 private:
  void flush();

  OutputFile file_;
  std::mutex mutex_;
  std::string pending_;
  uint64_t written_ = 0;
  uint32_t version_ = 2;
};

/// Reads a journal of any version. Only the header is checked at first.
class Journal {
 public:
  using Visit = std::function<void(uint32_t file, uint64_t offset, std::string_view undo)>;

  explicit Journal(const Path& path);

  const std::string& name() const { return bytes_->name(); }
  const JournalFrame& frame() const { return frame_; }
  bool is_of_archive() const { return frame_.old_size != 0; }
  std::string description() const;
  /// Visits the records, but only if every record is sound and lies inside files of these sizes.
  void for_each_undo(const std::vector<uint64_t>& sizes, const Visit& visit) const;

 private:
  void for_each_record(const Visit& visit) const;
  [[noreturn]] void fail() const;

  Bytes bytes_;
  uint32_t version_ = 0;
  JournalFrame frame_;
};

}  // namespace pt2kit
