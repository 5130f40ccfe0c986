#pragma once

#include <sys/stat.h>

#include <filesystem>
#include <string>

#include <memory>
#include <vector>
#include "formats/io/bytes.h"
#include "formats/support/after_fork.h"

namespace pt2kit {

using Path = std::filesystem::path;

/// Owns a file descriptor. Every call either completes or fails with the file's name.
class File {
 public:
  File(int descriptor, std::string name) : descriptor_(descriptor), name_(std::move(name)) {}
  File(File&& other) noexcept;
  File& operator=(File&& other) noexcept;
  ~File();

  /// Opens a regular file with open(2) flags.
  static File open(const Path& path, int flags, mode_t mode = 0);

  File duplicate() const;
  /// Calls flock(2) without waiting, and returns 0 or the errno. The lock ends with this object, and no forked child
  /// inherits it.
  int try_lock(int operation);
  int descriptor() const { return descriptor_; }
  const std::string& name() const { return name_; }
  struct stat status() const;
  uint64_t size() const { return static_cast<uint64_t>(status().st_size); }

  void read(uint64_t offset, ByteSpan out) const;
  void write(uint64_t offset, ConstByteSpan data) const;
  /// Starts writing to the disk. Call it after each of many writes whose offsets ascend.
  void start_writeback(uint64_t offset, uint64_t size) const;
  /// Starts writing a range to the disk, and does not wait. The range must not be empty.
  void send_to_disk(uint64_t offset, uint64_t size) const;
  void resize(uint64_t size) const;
  void sync() const;

 private:
  void keep_from_children();

  int descriptor_;
  std::string name_;
  bool is_locked_ = false;
  std::unique_ptr<AfterFork> after_fork_;
};

/// A file's stamp changes once the file has been written to or replaced.
struct FileStamp {
  explicit FileStamp(const struct stat& status)
      : device(status.st_dev),
        inode(status.st_ino),
        size(status.st_size),
        written(status.st_mtim.tv_sec, status.st_mtim.tv_nsec) {}
  bool operator==(const FileStamp&) const = default;

  dev_t device;
  ino_t inode;
  off_t size;
  std::pair<time_t, int64_t> written;
};

bool is_folder(const Path& path);
bool is_present(const Path& path);
/// The entries directly in a folder, in order.
std::vector<Path> list_folder(const Path& folder);
/// Whether two paths name one file. Neither file need exist, and an empty path matches nothing.
bool is_same_file(const Path& a, const Path& b);

/// Makes the creation, renaming or removal of `path` durable.
void sync_parent_folder(const Path& path);

/// The folder that holds `path`, which is "." for a bare name.
Path parent_folder(const Path& path);

std::shared_ptr<WritableBytes> file_bytes(File file, std::string name = {});
Bytes open_bytes(const Path& path);

/// Bytes that hold no descriptor between reads. A read fails unless the file is still as `status` describes it.
Bytes bytes_on_demand(const Path& path, const struct stat& status);
Path scratch_folder();
/// An empty file in the scratch folder, with no name.
File scratch_file();
/// Zeroed working space that vanishes with its last reference: memory when small, else a nameless file in TMPDIR.
std::shared_ptr<WritableBytes> scratch_bytes(std::string name, uint64_t size);

}  // namespace pt2kit
