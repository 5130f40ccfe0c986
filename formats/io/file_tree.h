#pragma once

#include <string>
#include <vector>
#include "formats/io/bytes.h"

namespace pt2kit {

/// Files that are not on a local disk, by their names below a root, whose own name is "". One thread calls it.
class FileTree {
 public:
  enum class Kind : uint8_t { absent, file, folder };

  FileTree() = default;
  FileTree(const FileTree&) = delete;
  FileTree& operator=(const FileTree&) = delete;
  virtual ~FileTree() = default;

  virtual Kind kind_of(const std::string& name) = 0;
  /// Opens a file, and fails on anything else. A name gives the same bytes each time.
  virtual Bytes open(const std::string& name) = 0;
  /// The last parts of the names directly in a folder.
  virtual std::vector<std::string> list(const std::string& folder) = 0;
};

}  // namespace pt2kit
