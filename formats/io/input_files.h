#pragma once

#include <map>
#include <mutex>
#include <set>
#include <vector>
#include "formats/io/crc_audit.h"
#include "formats/io/file.h"
#include "formats/io/file_tree.h"

namespace pt2kit {

/// Every file that one operation reads, as it was when it was opened. One thread opens them.
class InputFiles {
 public:
  /// Makes `root`, and the paths below it, stand for the files of a tree. The last mount wins.
  void mount(const Path& root, std::shared_ptr<FileTree> tree);
  bool is_local(const Path& path) const { return mount_of(path).first == nullptr; }
  bool is_present(const Path& path) const;
  bool is_folder(const Path& path) const;
  /// The entries directly in a folder, in order.
  std::vector<Path> list(const Path& folder) const;
  /// Opens a file without counting it as an input.
  Bytes peek(const Path& path) const;

  /// Opens an input. The first files stay open, and later files are opened for each read, since a process may keep only
  /// so many.
  Bytes open(const Path& path);
  /// Counts a file that the caller opened as an input.
  Bytes take(File file);
  /// Counts all that lies in a folder, now or later, as input.
  void take_folder(const Path& folder);

  /// The name under which the file at `path` was opened, if it was, through any link.
  std::optional<std::string> find(const Path& path) const;
  /// The folder that was taken and would hold `path`, if any.
  std::optional<Path> folder_around(const Path& path) const;
  /// The paths of all inputs. Local files come first, in the order of their opening.
  std::vector<Path> paths() const;
  /// Fails if a file has been written to since it was opened.
  void check_unchanged() const;

 private:
  struct Input {
    Bytes bytes;
    FileStamp stamp;
  };

  Bytes remember(Bytes bytes, const struct stat& status);
  /// The tree that holds a path, or null, and the path's name in it.
  std::pair<FileTree*, std::string> mount_of(const Path& path) const;

  std::vector<Input> inputs_;
  std::map<std::pair<dev_t, ino_t>, size_t> by_identity_;
  std::vector<Path> folders_;
  std::vector<std::pair<std::string, std::shared_ptr<FileTree>>> mounts_;
  std::set<Path> mounted_inputs_;
};

/// How a reader opens its files: they are recorded in `files`, and the entries of zips are watched by `audit`, if there
/// is one.
struct Reading {
  InputFiles& files;
  CrcAudit* audit = nullptr;
};

}  // namespace pt2kit
