#include "tests/support/io_faults.h"

#include <unistd.h>

#include <sys/wait.h>
#include <cerrno>
#include <random>
#include <string>
#include <vector>
#include "tests/support/check.h"
#include "tests/support/files.h"

// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming): the linker's --wrap fixes these names.
extern "C" {
ssize_t __real_pwrite(int descriptor, const void* data, size_t size, off_t offset);
int __real_fsync(int descriptor);
int __real_ftruncate(int descriptor, off_t size);
int __real_rename(const char* from, const char* to);
int __real_unlink(const char* path);
}

namespace pt2kit::test {
namespace {

struct UnsyncedWrite {
  int descriptor;
  off_t offset;
  std::string old_bytes;
};

IoFault armed;
bool struck = false;
std::vector<UnsyncedWrite> unsynced;

/// Whether this call fails. It does not return from a crash.
bool strikes() {
  const bool stays_dead = struck && armed.kind == IoFault::Kind::dead_disk;
  const bool is_due = armed.calls_before == 0;
  if (armed.calls_before >= 0) --armed.calls_before;
  if (!stays_dead && !is_due) return false;
  struck = true;
  errno = EIO;
  if (armed.kind == IoFault::Kind::error || armed.kind == IoFault::Kind::dead_disk) return true;
  std::mt19937_64 random(armed.seed);
  for (auto write = unsynced.rbegin(); write != unsynced.rend(); ++write) {
    if (random() % 2 == 0)
      __real_pwrite(write->descriptor, write->old_bytes.data(), write->old_bytes.size(), write->offset);
  }
  _exit(kCrashStatus);
}

}  // namespace

void arm(IoFault fault) {
  armed = fault;
  struck = false;
}

bool disarm() {
  const bool result = struck;
  arm({});
  return result;
}

bool crashes(IoFault fault, const std::function<void()>& work) {
  const pid_t child = fork();
  if (child == 0) {
    arm(fault);
    _exit(error_of(work) == "no error" ? 0 : 1);
  }
  int status = 0;
  waitpid(child, &status, 0);
  REQUIRE((status == 0 || WEXITSTATUS(status) == kCrashStatus));
  return status != 0;
}

extern "C" {

ssize_t __wrap_pwrite(int descriptor, const void* data, size_t size, off_t offset) {
  if (armed.kind == IoFault::Kind::power_loss) {
    std::string old_bytes(size, '\0');
    if (pread(descriptor, old_bytes.data(), size, offset) >= 0)
      unsynced.push_back({descriptor, offset, std::move(old_bytes)});
  }
  if (armed.calls_before == 0) __real_pwrite(descriptor, data, size / 2, offset);
  return strikes() ? -1 : __real_pwrite(descriptor, data, size, offset);
}

int __wrap_fsync(int descriptor) {
  if (strikes()) return -1;
  if (armed.kind == IoFault::Kind::power_loss)
    std::erase_if(unsynced, [&](const UnsyncedWrite& write) { return write.descriptor == descriptor; });
  return __real_fsync(descriptor);
}

int __wrap_ftruncate(int descriptor, off_t size) { return strikes() ? -1 : __real_ftruncate(descriptor, size); }
int __wrap_rename(const char* from, const char* to) { return strikes() ? -1 : __real_rename(from, to); }
int __wrap_unlink(const char* path) { return strikes() ? -1 : __real_unlink(path); }
}
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)

}  // namespace pt2kit::test
