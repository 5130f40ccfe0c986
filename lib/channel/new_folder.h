#pragma once

#include "formats/io/file.h"
#include "formats/support/job.h"

namespace pt2kit {

/// The folder that the first pull of a checkpoint writes to. This is a hidden folder that then takes the replica's
/// name, or the replica's own folder if that exists, as a mount point does. A locked file inside keeps other pulls out,
/// and tells the next pull that a killed pull left the folder's content.
class NewFolder {
 public:
  /// Whether a first pull may write at a path.
  static bool is_free(const Path& replica);

  /// Fails as a conflict if another pull was there first.
  NewFolder(const Path& replica, const std::string& channel_id, const Job& job);
  NewFolder(const NewFolder&) = delete;
  NewFolder& operator=(const NewFolder&) = delete;
  ~NewFolder();

  const Path& path() const { return path_; }
  /// Gives the folder the replica's name. Call it once the files are in the folder.
  void publish();

 private:
  void lock(const Job& job);
  void claim(const std::string& channel_id);
  void give_up() noexcept;

  Path replica_;
  Path path_;
  File marker_{-1, {}};
  bool may_hold_files_ = false;
};

}  // namespace pt2kit
