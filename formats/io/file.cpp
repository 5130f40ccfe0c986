#include "formats/io/file.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <tuple>
#include <utility>

#include <sys/file.h>
#include <algorithm>
#include "formats/support/fail.h"
#include "formats/support/machine.h"

namespace pt2kit {
namespace {

class FileBytes final : public WritableBytes {
 public:
  FileBytes(std::string name, File file) : WritableBytes(std::move(name), file.size()), file_(std::move(file)) {}

  std::optional<FileExtent> extent() const override { return FileExtent{file_.descriptor(), 0}; }
  void write(uint64_t offset, ConstByteSpan data) override { file_.write(offset, data); }

 private:
  void read_within(uint64_t offset, ByteSpan out) const override { file_.read(offset, out); }

  File file_;
};

class OnDemandBytes final : public ByteSource {
 public:
  OnDemandBytes(const Path& path, const struct stat& status)
      : ByteSource(path.string(), static_cast<uint64_t>(status.st_size)), stamp_(status) {}

 private:
  void read_within(uint64_t offset, ByteSpan out) const override {
    const File file = File::open(name(), O_RDONLY);
    if (FileStamp(file.status()) != stamp_) fail_conflict("{} changed while it was being read", name());
    file.read(offset, out);
  }

  FileStamp stamp_;
};

}  // namespace

File::File(File&& other) noexcept
    : descriptor_(std::exchange(other.descriptor_, -1)),
      name_(std::move(other.name_)),
      is_locked_(std::exchange(other.is_locked_, false)),
      after_fork_(std::move(other.after_fork_)) {}

File& File::operator=(File&& other) noexcept {
  std::swap(descriptor_, other.descriptor_);
  std::swap(name_, other.name_);
  std::swap(is_locked_, other.is_locked_);
  std::swap(after_fork_, other.after_fork_);
  return *this;
}

File::~File() {
  // Closing alone would leave the lock to a child that was forked between the opening and the locking.
  if (is_locked_) flock(descriptor_, LOCK_UN);
  after_fork_.reset();
  if (descriptor_ >= 0) close(descriptor_);
}

File File::open(const Path& path, int flags, mode_t mode) {
  // O_NONBLOCK keeps a named pipe from hanging the open, and means nothing for a regular file.
  const int descriptor = ::open(path.c_str(), flags | O_CLOEXEC | O_NONBLOCK, mode);
  if (descriptor < 0) fail_errno((flags & O_CREAT) != 0 ? "create" : "open", path.string());
  File file(descriptor, path.string());
  const mode_t kind = file.status().st_mode;
  if (!S_ISREG(kind))
    fail_invalid("{} is {}, not a regular file", path.string(), S_ISDIR(kind) ? "a folder" : "a pipe or device");
  return file;
}

File File::duplicate() const {
  File copy(fcntl(descriptor_, F_DUPFD_CLOEXEC, 0), name_);
  if (copy.descriptor() < 0) fail_errno("open", name_);
  if (after_fork_) copy.keep_from_children();
  return copy;
}

int File::try_lock(int operation) {
  keep_from_children();
  is_locked_ = flock(descriptor_, operation | LOCK_NB) == 0;
  return is_locked_ ? 0 : errno;
}

// The descriptor's number stays taken, since the child has a copy of this object.
void File::keep_from_children() {
  after_fork_ = std::make_unique<AfterFork>([descriptor = descriptor_] {
    const int nothing = ::open("/dev/null", O_RDONLY | O_CLOEXEC);
    dup3(nothing, descriptor, O_CLOEXEC);
    close(nothing);
  });
}

struct stat File::status() const {
  struct stat status{};
  if (fstat(descriptor_, &status) != 0) fail_errno("examine", name_);
  return status;
}

void File::read(uint64_t offset, ByteSpan out) const {
  while (!out.empty()) {
    const ssize_t done = pread(descriptor_, out.data(), out.size(), static_cast<off_t>(offset));
    if (done < 0 && errno == EINTR) continue;
    if (done < 0) fail_errno("read", name_);
    if (done == 0) fail_conflict("{} shrank while it was being read", name_);
    offset += static_cast<uint64_t>(done);
    out = out.subspan(static_cast<size_t>(done));
  }
}

void File::write(uint64_t offset, ConstByteSpan data) const {
  while (!data.empty()) {
    const ssize_t done = pwrite(descriptor_, data.data(), data.size(), static_cast<off_t>(offset));
    if (done < 0 && errno == EINTR) continue;
    if (done < 0) fail_errno("write", name_);
    offset += static_cast<uint64_t>(done);
    data = data.subspan(static_cast<size_t>(done));
  }
}

// Lets the disk work during the writes, instead of starting at the final sync. The range that is sent lies some way
// behind the write, in aligned blocks, because a page that another thread is about to dirty would go to the disk twice.
void File::start_writeback(uint64_t offset, uint64_t size) const {
  constexpr uint64_t kBlock = uint64_t{2} << 20;
  const uint64_t end = (offset + size) / kBlock * kBlock;
  const uint64_t begin = offset / kBlock * kBlock;
  constexpr uint64_t kLag = 8 * kBlock;
  if (end > begin && begin >= kLag) send_to_disk(begin - kLag, end - begin);
}

void File::send_to_disk(uint64_t offset, uint64_t size) const {
  sync_file_range(descriptor_, static_cast<off64_t>(offset), static_cast<off64_t>(size), SYNC_FILE_RANGE_WRITE);
}

void File::resize(uint64_t size) const {
  if (ftruncate(descriptor_, static_cast<off_t>(size)) != 0) fail_errno("resize", name_);
}

void File::sync() const {
  if (fsync(descriptor_) != 0) fail_errno("sync", name_);
}

bool is_folder(const Path& path) {
  std::error_code ignored;
  return std::filesystem::is_directory(path, ignored);
}

bool is_present(const Path& path) {
  std::error_code ignored;
  return std::filesystem::exists(path, ignored);
}

std::vector<Path> list_folder(const Path& folder) {
  std::vector<Path> paths;
  std::error_code error;
  for (std::filesystem::directory_iterator item(folder, error), end; !error && item != end; item.increment(error))
    paths.push_back(item->path());
  if (error) fail_errno("list", folder.string(), error.value());
  std::ranges::sort(paths);
  return paths;
}

bool is_same_file(const Path& a, const Path& b) {
  if (a.empty() || b.empty()) return false;
  std::error_code error;
  return std::filesystem::equivalent(a, b, error) || std::filesystem::absolute(a, error).lexically_normal() ==
                                                         std::filesystem::absolute(b, error).lexically_normal();
}

Path parent_folder(const Path& path) { return path.has_parent_path() ? path.parent_path() : Path("."); }

void sync_parent_folder(const Path& path) {
  const Path folder = parent_folder(path);
  const File handle(::open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC), folder.string());
  // A folder may be writable without being readable, and some file systems cannot sync folders.
  if (handle.descriptor() >= 0 && fsync(handle.descriptor()) != 0 && errno != EINVAL) fail_errno("sync", handle.name());
}

std::shared_ptr<WritableBytes> file_bytes(File file, std::string name) {
  if (name.empty()) name = file.name();
  return std::make_shared<FileBytes>(std::move(name), std::move(file));
}

Bytes open_bytes(const Path& path) { return file_bytes(File::open(path, O_RDONLY)); }

Bytes bytes_on_demand(const Path& path, const struct stat& status) {
  return std::make_shared<OnDemandBytes>(path, status);
}

// The default is /var/tmp, because /tmp is often held in memory.
Path scratch_folder() { return environment("TMPDIR").value_or("/var/tmp"); }

File scratch_file() {
  const std::string folder = scratch_folder().string();
  std::string pattern = folder + "/pt2kit-XXXXXX";
  File file(mkostemp(pattern.data(), O_CLOEXEC), fmt::format("a temporary file in {} (set TMPDIR to move it)", folder));
  if (file.descriptor() < 0) fail_errno("create", file.name());
  unlink(pattern.c_str());
  return file;
}

std::shared_ptr<WritableBytes> scratch_bytes(std::string name, uint64_t size) {
  constexpr uint64_t kLargestInMemory = uint64_t{4} << 20;
  if (size <= kLargestInMemory) return memory_bytes(std::move(name), std::string(size, '\0'));
  File file = scratch_file();
  file.resize(size);
  return file_bytes(std::move(file), std::move(name));
}

}  // namespace pt2kit
