#pragma once

#include <set>
#include "formats/io/file.h"
#include "formats/support/job.h"

namespace pt2kit {

/// Replaces, adds and removes several files of a folder in one step, and changes no byte that a reader may have open.
/// For a moment each of their names is a symbolic link through one more link, whose renaming is that step. So the
/// folder shows one version at all times, also after a kill. man/pt2-formats.5.md gives the protocol.
///
/// The folder itself is never renamed, because it may be a mount point, or be mounted into a container.
class FileSwap {
 public:
  /// Waits for any other swap that has this `work_name`, and finishes what a killed one left.
  FileSwap(Path folder, std::string work_name, const Job& job);
  FileSwap(const FileSwap&) = delete;
  FileSwap& operator=(const FileSwap&) = delete;
  ~FileSwap();

  /// The path at which to write a file's new content. That file must be synced before `commit`.
  Path stage(const std::string& name);
  void remove(const std::string& name) { names_.insert(name); }
  /// If this fails, the folder is as it was.
  void commit();
  /// Turns the links into files again. The folder can be read whether or not this succeeds.
  void settle();

 private:
  void lock(const Job& job);
  Path link_text_for(const Path& name) const;
  void replace_by_link(const Path& path, const Path& text) const;
  void sync_folders(const Path& top) const;

  Path folder_;
  std::string work_name_;
  Path work_;
  File lock_{-1, {}};
  std::set<std::string> names_;
};

}  // namespace pt2kit
