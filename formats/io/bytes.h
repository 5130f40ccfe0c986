#pragma once

#include <bit>
#include <cstdint>
#include <cstring>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace pt2kit {

static_assert(std::endian::native == std::endian::little, "every format here is little-endian");

using ByteSpan = std::span<std::byte>;
using ConstByteSpan = std::span<const std::byte>;

/// Where a byte source lies in an open file, for copies made by the kernel.
struct FileExtent {
  int descriptor = -1;
  uint64_t offset = 0;
};

class DeviceBytes;

/// Bytes addressed by offset. Any number of threads may read at once.
class ByteSource {
 public:
  ByteSource(std::string name, uint64_t size) : name_(std::move(name)), size_(size) {}
  ByteSource(const ByteSource&) = delete;
  ByteSource& operator=(const ByteSource&) = delete;
  virtual ~ByteSource() = default;

  /// The name of the bytes in messages.
  const std::string& name() const { return name_; }
  uint64_t size() const { return size_; }

  /// Fills all of `out`, or fails.
  void read(uint64_t offset, ByteSpan out) const;
  std::string read_string(uint64_t offset, uint64_t size) const;
  /// Reads everything, and fails if that is more than `limit` bytes.
  std::string read_all(uint64_t limit) const;
  void check_range(uint64_t offset, uint64_t size) const;
  void check_size(uint64_t limit) const;

  virtual std::optional<FileExtent> extent() const { return std::nullopt; }
  /// The address of the bytes, if they lie in the host's memory and can be used with no copy. Otherwise null.
  virtual const std::byte* memory() const { return nullptr; }
  /// These bytes, if they lie in a GPU's memory. Otherwise null.
  virtual const DeviceBytes* on_device() const { return nullptr; }
  /// The source that these bytes are a slice of, and where they begin in it.
  virtual std::pair<const ByteSource*, uint64_t> origin() const { return {this, 0}; }

 private:
  virtual void read_within(uint64_t offset, ByteSpan out) const = 0;

  std::string name_;
  uint64_t size_;
};

using Bytes = std::shared_ptr<const ByteSource>;

/// Bytes that can be overwritten too. Threads may write distinct ranges at once.
class WritableBytes : public ByteSource {
 public:
  using ByteSource::ByteSource;
  virtual void write(uint64_t offset, ConstByteSpan data) = 0;
};

std::shared_ptr<WritableBytes> memory_bytes(std::string name, std::string content);
Bytes zero_bytes(uint64_t size);
Bytes slice(Bytes whole, uint64_t offset, uint64_t size);

uint64_t total_size(const std::vector<Bytes>& parts);
/// Compares two sources, a block at a time.
bool same_bytes(const Bytes& a, const Bytes& b);

inline ConstByteSpan as_bytes(std::string_view text) { return std::as_bytes(std::span(text.data(), text.size())); }
inline ByteSpan as_writable(std::string& text) { return std::as_writable_bytes(std::span(text.data(), text.size())); }

template <typename T>
T load(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof(T));
  return value;
}

template <typename T>
void append(std::string& out, T value) {
  out.append(reinterpret_cast<const char*>(&value), sizeof(T));
}

/// Reads fields in turn from bytes in memory, and fails at their end.
class ByteReader {
 public:
  ByteReader(std::string_view data, std::string_view what) : rest_(data), what_(what) {}

  std::string_view take(uint64_t size);
  template <typename T>
  T next() {
    return load<T>(take(sizeof(T)).data());
  }
  std::string_view rest() const { return rest_; }

 private:
  std::string_view rest_;
  std::string_view what_;
};

}  // namespace pt2kit
