#include "formats/io/output_file.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <random>

#include <tuple>
#include "formats/support/fail.h"

namespace pt2kit {
namespace {

constexpr mode_t kNewFileMode = 0666;

/// Follows a symbolic link, so that the link survives and its target is replaced.
Path replaceable_path(const Path& path, OutputFile::Links links) {
  std::error_code error;
  const auto status = std::filesystem::status(path, error);
  if (!std::filesystem::exists(status)) {
    if (!path.has_filename()) fail_usage("the output '{}' does not name a file", path.string());
    return path;
  }
  if (!std::filesystem::is_regular_file(status)) {
    fail_usage("the output {} is {}, not a regular file", path.string(),
               std::filesystem::is_directory(status) ? "a folder" : "a pipe or device");
  }
  const Path resolved = std::filesystem::canonical(path, error);
  return error || links == OutputFile::Links::replace ? path : resolved;
}

Path temporary_beside(const Path& path) {
  std::random_device random;
  return parent_folder(path) / fmt::format(".pt2kit-{:08x}{:08x}.partial", random(), random());
}

}  // namespace

void Readers::narrow_to(const struct stat& status) {
  if ((status.st_mode & S_IROTH) != 0) return;
  mode &= ~mode_t{S_IRWXO};
  if ((status.st_mode & S_IRGRP) == 0 || group.value_or(status.st_gid) != status.st_gid) mode &= ~mode_t{S_IRWXG};
  group = status.st_gid;
}

OutputFile::OutputFile(const Path& path, Links links, Readers readers)
    : path_(replaceable_path(path, links)), file_(-1, path.string()), readers_(readers) {
  // Naming a nameless file later goes through /proc.
  int descriptor = access("/proc/self/fd", X_OK) == 0
                       ? open(parent_folder(path_).c_str(), O_TMPFILE | O_RDWR | O_CLOEXEC, kNewFileMode & readers.mode)
                       : -1;
  if (descriptor < 0) {
    temporary_ = temporary_beside(path_);
    descriptor = open(temporary_.c_str(), O_CREAT | O_EXCL | O_RDWR | O_CLOEXEC, kNewFileMode & readers.mode);
    if (descriptor < 0) fail_errno("create", path.string());
  }
  file_ = File(descriptor, path.string());
}

std::unique_ptr<OutputFile> OutputFile::scratch(const std::string& name) {
  auto file = std::make_unique<OutputFile>(scratch_folder() / name, Links::replace, Readers{.mode = 0600});
  file->is_scratch_ = true;
  return file;
}

OutputFile::~OutputFile() {
  if (!temporary_.empty()) unlink(temporary_.c_str());
}

void OutputFile::reserve(uint64_t size) const {
  if (is_scratch_) return file_.resize(size);
  if (size == 0 || fallocate(file_.descriptor(), 0, 0, static_cast<off_t>(size)) == 0) return;
  if (errno == ENOSPC || errno == EDQUOT || errno == EFBIG)
    fail_errno(fmt::format("write {} bytes to", size), file_.name());
  file_.resize(size);
}

void OutputFile::write(uint64_t offset, ConstByteSpan data) const {
  file_.write(offset, data);
  if (!is_scratch_) file_.start_writeback(offset, data.size());
}

bool OutputFile::copy(const ByteSource& from, uint64_t from_offset, uint64_t size, uint64_t offset) const {
  const auto extent = from.extent();
  if (!extent) return false;
  auto in = static_cast<off64_t>(extent->offset + from_offset);
  auto out = static_cast<off64_t>(offset);
  for (uint64_t left = size; left > 0;) {
    const ssize_t done = copy_file_range(extent->descriptor, &in, file_.descriptor(), &out, left, 0);
    if (done <= 0) return false;  // A real fault comes back, with its cause, on the caller's own read or write.
    left -= static_cast<uint64_t>(done);
  }
  if (!is_scratch_) file_.start_writeback(offset, size);
  return true;
}

uint64_t OutputFile::write_all(uint64_t offset, const ByteSource& from) const {
  constexpr uint64_t kBlockBytes = 1 << 20;
  for (uint64_t done = 0; done < from.size(); done += kBlockBytes)
    write(offset + done, as_bytes(from.read_string(done, std::min(kBlockBytes, from.size() - done))));
  return from.size();
}

void OutputFile::take_permissions(const struct stat& other) const {
  // Only root may give a file away; anyone else keeps the group if they can.
  if (fchown(file_.descriptor(), other.st_uid, other.st_gid) != 0) {
    [[maybe_unused]] const int ignored = fchown(file_.descriptor(), static_cast<uid_t>(-1), other.st_gid);
  }
  fchmod(file_.descriptor(), other.st_mode & 07777);
}

void OutputFile::restrict_permissions() const {
  const struct stat status = file_.status();
  mode_t mode = status.st_mode & readers_.mode;
  if (readers_.group && status.st_gid != readers_.group && (mode & S_IRWXG) != 0 &&
      fchown(file_.descriptor(), static_cast<uid_t>(-1), *readers_.group) != 0)
    mode &= ~mode_t{S_IRWXG};
  if (mode != (status.st_mode & 07777)) fchmod(file_.descriptor(), mode);
}

void OutputFile::set_aside() {
  if (file_.descriptor() < 0) return;
  if (struct stat old{}; stat(path_.c_str(), &old) == 0) take_permissions(old);
  restrict_permissions();
  file_.sync();
  take_temporary_name();
}

void OutputFile::take_temporary_name() {
  if (temporary_.empty()) {
    const Path name = temporary_beside(path_);
    const std::string self = fmt::format("/proc/self/fd/{}", file_.descriptor());
    if (linkat(AT_FDCWD, self.c_str(), AT_FDCWD, name.c_str(), AT_SYMLINK_FOLLOW) != 0)
      fail_errno("create", file_.name());
    temporary_ = name;
  }
  file_ = File(-1, file_.name());
}

bool OutputFile::is_temporary(const Path& path) {
  return path.filename().native().starts_with(".pt2kit-") && path.extension() == ".partial";
}

void OutputFile::publish_unsynced() {
  take_temporary_name();
  rename_into_place();
}

bool OutputFile::publish_if_absent() {
  set_aside();
  if (link(temporary_.c_str(), path_.c_str()) != 0) {
    if (errno == EEXIST) return false;
    if (errno == EPERM || errno == ENOSYS || errno == EOPNOTSUPP)
      fail_io(
          "cannot create {}: its file system has no hard links. If that is a mounted bucket, name the bucket by s3://",
          file_.name());
    fail_errno("make the hard link", file_.name());
  }
  sync_parent_folder(path_);
  return true;
}

void OutputFile::rename_into_place() {
  if (rename(temporary_.c_str(), path_.c_str()) != 0) fail_errno("replace", file_.name());
  temporary_.clear();
}

void OutputFile::publish() {
  set_aside();
  rename_into_place();
  sync_parent_folder(path_);
}

void OutputFile::rename_together(std::deque<OutputFile>& files, const std::function<void()>& then) {
  for (OutputFile& file : files) file.set_aside();
  // The last rename needs no way back.
  std::vector<Path> old_names;
  for (size_t i = 0; i + (then ? 0 : 1) < files.size(); ++i) old_names.push_back(temporary_beside(files[i].path_));
  size_t renamed = 0;
  try {
    for (size_t i = 0; i < old_names.size(); ++i) {
      if (rename(files[i].path_.c_str(), old_names[i].c_str()) != 0 && errno != ENOENT)
        fail_errno("replace", files[i].file_.name());
    }
    for (; renamed < files.size(); ++renamed) files[renamed].rename_into_place();
    if (then) then();
  } catch (const std::exception&) {
    for (size_t i = 0; i < renamed; ++i) unlink(files[i].path_.c_str());
    for (size_t i = 0; i < old_names.size(); ++i) std::ignore = rename(old_names[i].c_str(), files[i].path_.c_str());
    throw;
  }
  for (const Path& name : old_names) unlink(name.c_str());
}

}  // namespace pt2kit
