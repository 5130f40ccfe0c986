#include "lib/open/archive_lock.h"

#include <fcntl.h>
#include <sys/file.h>
#include <cerrno>
#include <chrono>
#include <thread>
#include "formats/journal/recovery.h"

namespace pt2kit {
namespace {

File open_locked(const Path& path, int flags, int lock, const Job& job) {
  for (;; std::this_thread::sleep_for(std::chrono::milliseconds(5))) {
    job.check_cancelled();
    File file = File::open(path, flags);
    const int failure = file.try_lock(lock);
    if (failure == EWOULDBLOCK || failure == EINTR) continue;
    if (failure == EBADF && flags == O_RDONLY && lock == LOCK_EX) {
      flags = O_RDWR;  // NFS gives an exclusive lock only to a writer.
      continue;
    }
    if (failure != 0 && flags == O_RDWR) fail_errno("lock", path.string(), failure);
    if (failure != 0) return file;  // Where nothing can be locked, nothing is updated in place either.

    // The writer that we waited for may have put a new file at this path.
    struct stat now{};
    if (stat(path.c_str(), &now) == 0 && now.st_ino == file.status().st_ino) return file;
  }
}

}  // namespace

File open_to_read(const Path& path, Sharing sharing, const Job& job) {
  File file = sharing == Sharing::unlocked
                  ? File::open(path, O_RDONLY)
                  : open_locked(path, O_RDONLY, sharing == Sharing::with_nobody ? LOCK_EX : LOCK_SH, job);
  const Path journal = journal_path(path);
  if (is_present(journal) && needs_rollback(file, journal)) {
    fail_damaged(
        "{}: an in-place update was interrupted, so PyTorch will not load it. Its journal is {}: the next apply-delta, "
        "materialize -o or externalize rolls the update back",
        path.string(), journal.string());
  }
  return file;
}

File open_to_update(Operation& operation, const Path& path) {
  File file = open_locked(path, O_RDWR, LOCK_EX, operation.job());
  const Recovery recovery = is_present(journal_path(path)) ? recover(file, journal_path(path)) : Recovery::not_needed;
  if (recovery != Recovery::not_needed)
    operation.warn(fmt::format("{} an interrupted in-place update of {}",
                               recovery == Recovery::completed ? "completed" : "rolled back", path.string()));
  return file;
}

}  // namespace pt2kit
