#include "lib/open/archive_access.h"

#include <fcntl.h>
#include <sys/file.h>

#include <cerrno>
#include <chrono>
#include <thread>

#include "formats/pt2/open_source.h"
#include "formats/support/fail.h"
#include "formats/zip/journal.h"
#include "lib/open/output_guards.h"

namespace pt2kit {
namespace {

bool is_folder(const Path& path) {
  std::error_code ignored;
  return std::filesystem::is_directory(path, ignored);
}

bool has_journal(const Path& path) {
  std::error_code ignored;
  return std::filesystem::exists(journal_path(path), ignored);
}

File open_locked(const Path& path, int flags, int lock, const Job& job) {
  for (;; std::this_thread::sleep_for(std::chrono::milliseconds(5))) {
    job.check_cancelled();
    File file = File::open(path, flags);
    if (flock(file.descriptor(), lock | LOCK_NB) != 0) {
      if (errno == EWOULDBLOCK || errno == EINTR) continue;
      if (flags == O_RDWR) fail_errno("lock", path.string());
      return file;  // Where nothing can be locked, nothing is updated in place either.
    }
    // The writer that we waited for may have put a new file at this path.
    struct stat now{};
    if (stat(path.c_str(), &now) == 0 && now.st_ino == file.status().st_ino) return file;
  }
}

File open_for_reading(const Path& path, int lock, const Job& job) {
  File file = open_locked(path, O_RDONLY, lock, job);
  if (has_journal(path) && needs_rollback(file, journal_path(path))) {
    fail_damaged(
        "{}: an in-place update was interrupted, so PyTorch will not load it. Its journal is {}: the next apply-delta, "
        "materialize -o or externalize rolls the update back",
        path.string(), journal_path(path).string());
  }
  return file;
}

}  // namespace

Container open_to_read(const Path& path, CrcAudit* audit, const Job& job) {
  return is_folder(path) ? open_container(path, audit)
                         : open_container(file_bytes(open_for_reading(path, LOCK_SH, job)), audit);
}

std::optional<Archive> open_if_archive_to_read(const Path& path, CrcAudit* audit, const Job& job) {
  return is_folder(path) ? open_if_archive(path, audit)
                         : open_if_archive(file_bytes(open_for_reading(path, LOCK_SH, job)), audit);
}

Archive open_to_rewrite(const Path& path, const Path& output, CrcAudit& audit, const Job& job, ChangeReport& report) {
  if (is_folder(path)) return open_archive(path, {&audit});
  if (has_journal(path)) open_to_update(path, job, report);
  const Bytes file = file_bytes(open_for_reading(path, is_same_file(path, output) ? LOCK_EX : LOCK_SH, job));
  return read_archive(open_container(file, &audit), {&audit});
}

File open_to_update(const Path& path, const Job& job, ChangeReport& report) {
  if (is_folder(path))
    fail_usage("{} is a folder, which --in-place cannot update; write a new archive with -o", path.string());
  File file = open_locked(path, O_RDWR, LOCK_EX, job);
  if (has_journal(path) && recover(file, journal_path(path))) {
    report.warnings.push_back(fmt::format("rolled back an interrupted in-place update of {}", path.string()));
  }
  return file;
}

}  // namespace pt2kit
