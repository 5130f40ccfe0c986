#include "formats/zip/inflate.h"

#include <zip.h>

#include <cerrno>
#include <mutex>
#include <utility>
#include <vector>

#include "formats/io/buffer.h"
#include "formats/io/file.h"
#include "formats/support/fail.h"

namespace pt2kit {

/// A libzip archive over a byte source. It serves one thread at a time.
class ZipHandle {
 public:
  explicit ZipHandle(Bytes file) : file_(std::move(file)) {
    zip_error_init(&error_);
    zip_source_t* source = zip_source_function_create(&ZipHandle::serve, this, &error_);
    if (source != nullptr) archive_ = zip_open_from_source(source, ZIP_RDONLY, &error_);
    if (archive_ != nullptr) return;
    zip_source_free(source);
    const std::string cause = zip_error_strerror(&error_);
    zip_error_fini(&error_);
    fail_invalid("{}: cannot read the zip: {}", file_->name(), cause);
  }
  ZipHandle(const ZipHandle&) = delete;
  ZipHandle& operator=(const ZipHandle&) = delete;
  ~ZipHandle() {
    zip_discard(archive_);
    zip_error_fini(&error_);
  }

  void inflate(uint64_t index, const ByteSource& entry, WritableBytes& out, uint64_t out_offset) {
    const std::unique_ptr<zip_file_t, int (*)(zip_file_t*)> file(zip_fopen_index(archive_, index, 0), zip_fclose);
    if (!file) fail_invalid("{}: cannot inflate: {}", entry.name(), zip_strerror(archive_));
    const Buffer block(256 << 10);
    // libzip reports a bad CRC only on the read past the end.
    for (uint64_t done = 0;;) {
      const zip_int64_t got = zip_fread(file.get(), block.data(), block.size());
      if (got < 0) fail_damaged("{}: damaged: {}", entry.name(), zip_file_strerror(file.get()));
      const auto size = static_cast<uint64_t>(got);
      if (size > entry.size() - done || (size == 0 && done != entry.size())) {
        fail_damaged("{}: damaged: it does not inflate to the {} bytes that it claims", entry.name(), entry.size());
      }
      if (size == 0) return;
      out.write(out_offset + done, block.span().first(size));
      done += size;
    }
  }

 private:
  static zip_int64_t serve(void* self, void* data, zip_uint64_t length, zip_source_cmd_t command) {
    auto& handle = *static_cast<ZipHandle*>(self);
    try {
      return handle.serve_command(data, length, command);
    } catch (const std::exception&) {
      zip_error_set(&handle.error_, ZIP_ER_READ, EIO);  // No exception may cross libzip's C frames.
      return -1;
    }
  }

  zip_int64_t serve_command(void* data, zip_uint64_t length, zip_source_cmd_t command) {
    switch (command) {
      case ZIP_SOURCE_SUPPORTS: return ZIP_SOURCE_SUPPORTS_SEEKABLE;
      case ZIP_SOURCE_TELL: return static_cast<zip_int64_t>(position_);
      case ZIP_SOURCE_ERROR: return zip_error_to_data(&error_, data, length);
      case ZIP_SOURCE_READ:
        length = std::min(length, file_->size() - position_);
        file_->read(position_, {static_cast<std::byte*>(data), length});
        position_ += length;
        return static_cast<zip_int64_t>(length);
      case ZIP_SOURCE_SEEK: {
        const zip_int64_t target = zip_source_seek_compute_offset(position_, file_->size(), data, length, &error_);
        if (target >= 0) position_ = static_cast<uint64_t>(target);
        return target < 0 ? -1 : 0;
      }
      case ZIP_SOURCE_STAT: {
        auto* status = static_cast<zip_stat_t*>(data);
        zip_stat_init(status);
        status->size = file_->size();
        status->valid = ZIP_STAT_SIZE;
        return sizeof(zip_stat_t);
      }
      default: return 0;
    }
  }

  Bytes file_;
  uint64_t position_ = 0;
  zip_error_t error_{};
  zip_t* archive_ = nullptr;
};

class Inflater {
 public:
  explicit Inflater(Bytes file) : file_(std::move(file)) {}

  /// Claims a part of the temporary file. All claims come before the first inflation.
  uint64_t claim(uint64_t size) { return std::exchange(total_bytes_, checked_add(total_bytes_, size)); }

  const ByteSource& inflate(uint64_t index, const ByteSource& entry, uint64_t offset) {
    std::unique_ptr<ZipHandle> handle;
    {
      const std::lock_guard lock(mutex_);
      if (!inflated_) inflated_ = scratch_bytes(file_->name(), total_bytes_);
      if (!idle_.empty()) {
        handle = std::move(idle_.back());
        idle_.pop_back();
      }
    }
    if (!handle) handle = std::make_unique<ZipHandle>(file_);
    handle->inflate(index, entry, *inflated_, offset);
    const std::lock_guard lock(mutex_);
    idle_.push_back(std::move(handle));
    return *inflated_;
  }

 private:
  Bytes file_;
  uint64_t total_bytes_ = 0;
  std::mutex mutex_;
  std::shared_ptr<WritableBytes> inflated_;
  std::vector<std::unique_ptr<ZipHandle>> idle_;
};

namespace {

class InflatedBytes final : public ByteSource {
 public:
  InflatedBytes(std::shared_ptr<Inflater> inflater, uint64_t index, std::string name, uint64_t size)
      : ByteSource(std::move(name), size),
        inflater_(std::move(inflater)),
        index_(index),
        offset_(inflater_->claim(size)) {}

 private:
  void read_within(uint64_t offset, ByteSpan out) const override {
    std::unique_lock lock(mutex_);
    if (content_ == nullptr) content_ = &inflater_->inflate(index_, *this, offset_);
    lock.unlock();
    content_->read(offset_ + offset, out);
  }

  std::shared_ptr<Inflater> inflater_;
  uint64_t index_;
  uint64_t offset_;
  mutable std::mutex mutex_;
  mutable const ByteSource* content_ = nullptr;
};

}  // namespace

std::shared_ptr<Inflater> make_inflater(Bytes zip) { return std::make_shared<Inflater>(std::move(zip)); }

Bytes inflated_bytes(std::shared_ptr<Inflater> inflater, uint64_t index, std::string name, uint64_t size) {
  return std::make_shared<InflatedBytes>(std::move(inflater), index, std::move(name), size);
}

}  // namespace pt2kit
