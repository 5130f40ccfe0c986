#include "lib/channel/new_folder.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>
#include <algorithm>
#include "formats/io/output_file.h"
#include "formats/support/fail.h"

namespace pt2kit {
namespace {

constexpr std::string_view kPullingName = ".pt2-pulling";

bool holds_nothing(const Path& folder) {
  return std::ranges::all_of(list_folder(folder), [](const Path& path) {
    return path.filename() == kPullingName || path.filename() == "lost+found";
  });
}

}  // namespace

bool NewFolder::is_free(const Path& replica) {
  return !is_present(replica) || (is_folder(replica) && (is_present(replica / kPullingName) || holds_nothing(replica)));
}

NewFolder::NewFolder(const Path& replica, const std::string& channel_id, const Job& job)
    : replica_(replica),
      path_(is_folder(replica)
                ? replica
                : parent_folder(replica) / fmt::format(".{}{}", replica.filename().string(), kPullingName)) {
  if (path_ != replica_ && mkdir(path_.c_str(), 0777) != 0 && errno != EEXIST) fail_errno("create", replica.string());
  lock(job);
  try {
    claim(channel_id);
  } catch (const std::exception&) {
    give_up();
    throw;
  }
}

NewFolder::~NewFolder() { give_up(); }

void NewFolder::lock(const Job& job) {
  const Path marker = path_ / kPullingName;
  File file(open(marker.c_str(), O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0666), marker.string());
  if (file.descriptor() < 0 && errno != ENOENT) fail_errno("create", marker.string());
  while (file.descriptor() >= 0 && file.try_lock(LOCK_EX) == EWOULDBLOCK) job.pause(0.02);
  struct stat now{};
  if (file.descriptor() < 0 || stat(marker.c_str(), &now) != 0 || now.st_ino != file.status().st_ino)
    fail_conflict("another pull made {} first", replica_.string());
  marker_ = std::move(file);
}

void NewFolder::claim(const std::string& channel_id) {
  const std::string owner = file_bytes(marker_.duplicate())->read_all(1024);
  // A pull writes no file before it has written the whole owner's id.
  may_hold_files_ = path_ == replica_ && owner.size() == channel_id.size() && owner.find('\0') == std::string::npos;
  if (may_hold_files_ && owner != channel_id)
    refuse("{} holds an unfinished pull from another channel; empty it", replica_.string());
  if (path_ == replica_ ? !may_hold_files_ && !holds_nothing(path_) : is_present(replica_))
    fail_conflict("another program made {} first", replica_.string());
  std::error_code ignored;
  for (const Path& path : list_folder(path_)) {
    if (path_ == replica_ ? OutputFile::is_temporary(path) : path.filename() != kPullingName)
      std::filesystem::remove_all(path, ignored);
  }
  marker_.write(0, as_bytes(channel_id));
  marker_.sync();
  sync_parent_folder(marker_.name());
}

void NewFolder::give_up() noexcept {
  if (may_hold_files_) return;
  try {
    std::filesystem::remove_all(path_ == replica_ ? path_ / kPullingName : path_);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the next pull clears it.
  }
}

void NewFolder::publish() {
  if (path_ != replica_ && rename(path_.c_str(), replica_.c_str()) != 0) fail_errno("create", replica_.string());
  may_hold_files_ = true;
  const Path marker = replica_ / kPullingName;
  if (unlink(marker.c_str()) != 0) fail_errno("remove", marker.string());
  sync_parent_folder(marker);
  if (path_ != replica_) sync_parent_folder(replica_);
}

}  // namespace pt2kit
