#pragma once

// The undo log of an in-place update. man/pt2-formats.5.md gives its layout and the order of writes.

#include <mutex>

#include "formats/io/output_file.h"

namespace pt2kit {

/// The archive's real path with ".pt2-journal" added.
Path journal_path(const Path& archive);

struct JournalFrame {
  uint64_t old_size = 0;
  uint64_t old_end_offset = 0;  // Of the zip's end signature.
  uint64_t new_size = 0;
  uint64_t new_end_offset = 0;
};

/// A journal appears whole and durable, or not at all. Threads may add to it at once.
class JournalWriter {
 public:
  explicit JournalWriter(const Path& path) : file_(path) {}

  /// Records what the archive holds at `offset` now.
  void add(uint64_t offset, ConstByteSpan old_bytes);
  void publish(const JournalFrame& frame, const File& archive);

 private:
  void flush();

  OutputFile file_;
  std::mutex mutex_;
  std::string pending_;
  uint64_t written_ = 0;
};

/// Writes the signature that makes a zip loadable, or the one that stands for it, and syncs.
void set_end_signature(const File& archive, uint64_t offset, bool valid);

/// Whether the journal's update began on this file and did not finish.
bool needs_rollback(const File& archive, const Path& journal);

/// Undoes an unfinished update, and removes the journal. Says whether there was anything to undo. It may be interrupted
/// and run again.
bool recover(const File& archive, const Path& journal);

void remove_journal(const Path& journal);

}  // namespace pt2kit
