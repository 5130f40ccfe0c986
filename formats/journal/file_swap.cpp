#include "formats/journal/file_swap.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>
#include "formats/support/fail.h"

namespace pt2kit {
namespace {

bool has_entry(const Path& path) {
  struct stat status{};
  return lstat(path.c_str(), &status) == 0;
}

/// Makes the folders that a file needs below `top`.
void make_folders_for(const Path& top, const Path& name) {
  for (Path folder = top; const Path& part : name.parent_path()) {
    folder /= part;
    if (std::error_code ignored; std::filesystem::is_symlink(folder, ignored))
      refuse("{} is a symbolic link, so others may share its files", folder.string());
    if (is_folder(folder)) continue;
    if (mkdir(folder.c_str(), 0777) != 0) fail_errno("create", folder.string());
    sync_parent_folder(folder);
  }
}

void add_files_below(const Path& top, const Path& folder, std::set<std::string>& names) {
  for (const Path& path : is_folder(top / folder) ? list_folder(top / folder) : std::vector<Path>()) {
    if (std::error_code ignored; is_folder(path) && !std::filesystem::is_symlink(path, ignored)) {
      add_files_below(top, folder / path.filename(), names);
    } else {
      names.insert((folder / path.filename()).string());
    }
  }
}

}  // namespace

FileSwap::FileSwap(Path folder, std::string work_name, const Job& job)
    : folder_(std::move(folder)), work_name_(std::move(work_name)), work_(folder_ / work_name_) {
  lock(job);
  settle();
}

FileSwap::~FileSwap() {
  try {
    settle();
    unlink((work_ / "lock").c_str());
    rmdir(work_.c_str());
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the next swap settles it.
  }
}

// The swap that held the lock removes its file, so the wait begins again with a new one.
void FileSwap::lock(const Job& job) {
  const Path path = work_ / "lock";
  for (;; job.pause(0.005)) {
    if (mkdir(work_.c_str(), 0777) != 0 && errno != EEXIST) fail_errno("write in", folder_.string());
    File file(open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0666), path.string());
    if (file.descriptor() < 0 && errno == ENOENT) continue;
    if (file.descriptor() < 0) fail_errno("create", path.string());
    const int failure = file.try_lock(LOCK_EX);
    if (failure == EWOULDBLOCK || failure == EINTR) continue;
    if (failure != 0) fail_errno("lock", path.string(), failure);
    if (struct stat now{}; stat(path.c_str(), &now) != 0 || now.st_ino != file.status().st_ino) continue;
    lock_ = std::move(file);
    return;
  }
}

Path FileSwap::stage(const std::string& name) {
  names_.insert(name);
  make_folders_for(work_, Path("new") / name);
  return work_ / "new" / name;
}

Path FileSwap::link_text_for(const Path& name) const {
  Path text;
  for ([[maybe_unused]] const Path& part : name.parent_path()) text /= "..";
  return text / work_name_ / "now" / name;
}

void FileSwap::replace_by_link(const Path& path, const Path& text) const {
  const Path made = work_ / "link";
  if (symlink(text.c_str(), made.c_str()) != 0) fail_errno("make a symbolic link for", path.string());
  if (rename(made.c_str(), path.c_str()) != 0) fail_errno("replace", path.string());
}

void FileSwap::sync_folders(const Path& top) const {
  std::set<Path> synced;
  for (const std::string& name : names_) {
    if (synced.insert(Path(name).parent_path()).second) sync_parent_folder(top / name);
  }
}

void FileSwap::commit() {
  std::erase_if(
      names_, [&](const std::string& name) { return !has_entry(folder_ / name) && !has_entry(work_ / "new" / name); });
  for (const std::string& name : names_) {
    for (const Path& top : {Path("old"), Path("new")}) make_folders_for(work_, top / name);
    make_folders_for(folder_, name);
    if (has_entry(folder_ / name) && link((folder_ / name).c_str(), (work_ / "old" / name).c_str()) != 0)
      fail_errno("make a hard link to", (folder_ / name).string());
  }
  sync_folders(work_ / "old");
  replace_by_link(work_ / "now", "old");
  sync_parent_folder(work_ / "now");
  sync_parent_folder(work_);
  for (const std::string& name : names_) replace_by_link(folder_ / name, link_text_for(name));
  sync_folders(folder_);
  replace_by_link(work_ / "now", "new");
}

void FileSwap::settle() {
  names_.clear();
  for (const char* side : {"old", "new"}) add_files_below(work_ / side, {}, names_);
  std::error_code ignored;
  std::erase_if(names_, [&](const std::string& name) {
    return std::filesystem::read_symlink(folder_ / name, ignored) != link_text_for(name);
  });
  if (!names_.empty()) sync_parent_folder(work_ / "now");
  for (const std::string& name : names_) {
    const Path content = work_ / "now" / name;
    const Path path = folder_ / name;
    if ((has_entry(content) ? rename(content.c_str(), path.c_str()) : unlink(path.c_str())) != 0)
      fail_errno("replace", path.string());
  }
  sync_folders(folder_);
  // A folder whose last file was removed goes too.
  for (const std::string& name : std::exchange(names_, {})) {
    if (Path(name).has_parent_path()) rmdir((folder_ / name).parent_path().c_str());
  }
  for (const char* part : {"link", "now", "old", "new"}) std::filesystem::remove_all(work_ / part, ignored);
}

}  // namespace pt2kit
