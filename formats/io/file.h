#pragma once

#include <sys/stat.h>

#include <filesystem>
#include <string>

#include "formats/io/bytes.h"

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
  int descriptor() const { return descriptor_; }
  const std::string& name() const { return name_; }
  struct stat status() const;
  uint64_t size() const { return static_cast<uint64_t>(status().st_size); }

  void read(uint64_t offset, ByteSpan out) const;
  void write(uint64_t offset, ConstByteSpan data) const;
  void resize(uint64_t size) const;
  void sync() const;

 private:
  int descriptor_;
  std::string name_;
};

/// Makes the creation, renaming or removal of `path` durable.
void sync_parent_folder(const Path& path);

/// The folder that holds `path`, which is "." for a bare name.
Path parent_folder(const Path& path);

std::shared_ptr<WritableBytes> file_bytes(File file);
Bytes open_bytes(const Path& path);

/// Holds no descriptor between reads, for folders with more files than a process may keep open.
/// A read fails if the file has changed since this call.
Bytes open_bytes_on_demand(const Path& path);

/// Zeroed working space that vanishes with its last reference: memory when small, else a nameless file in TMPDIR.
std::shared_ptr<WritableBytes> scratch_bytes(std::string name, uint64_t size);

}  // namespace pt2kit
