#pragma once

#include <deque>
#include <functional>
#include <optional>
#include "formats/io/file.h"

namespace pt2kit {

/// Who may read a new file, apart from its owner.
struct Readers {
  mode_t mode = 07777;
  /// The only group that the mode's group bits are meant for, if others may not read.
  std::optional<gid_t> group = {};

  /// Takes away whatever a file with this status does not grant.
  void narrow_to(const struct stat& status);
};

/// A file that appears at its path whole and durable, or not at all. Until then it has no name where the file system
/// allows, so even a killed process leaves nothing behind. Threads may write distinct ranges at once.
class OutputFile {
 public:
  /// What happens to a symbolic link at the output's path.
  enum class Links : uint8_t { follow, replace };

  explicit OutputFile(const Path& path, Links links = Links::follow, Readers readers = {});
  OutputFile(const OutputFile&) = delete;
  OutputFile& operator=(const OutputFile&) = delete;
  ~OutputFile();

  /// A file in the temporary folder that is never published, and so need not reach the disk.
  static std::unique_ptr<OutputFile> scratch(const std::string& name);

  /// Claims the space now, so that a full disk is found before the work and not after it.
  void reserve(uint64_t size) const;
  void write(uint64_t offset, ConstByteSpan data) const;
  /// Writes all of a source, and returns its size.
  uint64_t write_all(uint64_t offset, const ByteSource& from) const;
  /// Has the kernel copy (or share) a range of `from`. False if it cannot, and the caller must read and write.
  bool copy(const ByteSource& from, uint64_t from_offset, uint64_t size, uint64_t offset) const;

  void take_permissions(const struct stat& other) const;
  /// Does all of `publish` but the renaming, and closes the file. A killed process then leaves a hidden one behind.
  void set_aside();
  /// Syncs, and replaces whatever is at the path, keeping its permissions as far as `readers` allow.
  void publish();
  /// Like `publish`, with no sync. This suits a file that a power cut may empty without harm.
  void publish_unsynced();
  /// Syncs the file and gives it its path, unless something is there. If several files race for a path, one succeeds.
  bool publish_if_absent();
  /// Whether a path is that of a file on its way to being published.
  static bool is_temporary(const Path& path);
  /// Renames the files in order, all or none. What they replace is gone before the first appears, so that a killed
  /// process leaves no mix of old and new. If `then` fails, that is undone too. The caller syncs their folders.
  static void rename_together(std::deque<OutputFile>& files, const std::function<void()>& then = {});

  const Path& path() const { return path_; }
  const File& file() const { return file_; }

 private:
  void restrict_permissions() const;
  void take_temporary_name();
  void rename_into_place();

  Path path_;
  Path temporary_;  // The temporary path is empty while the file has no name.
  File file_;
  Readers readers_;
  bool is_scratch_ = false;
};

}  // namespace pt2kit
