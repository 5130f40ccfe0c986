#include "formats/io/bytes.h"

#include <algorithm>
#include "formats/support/fail.h"

namespace pt2kit {
namespace {

class MemoryBytes final : public WritableBytes {
 public:
  MemoryBytes(std::string name, std::string content)
      : WritableBytes(std::move(name), content.size()), content_(std::move(content)) {}

  void write(uint64_t offset, ConstByteSpan data) override {
    check_range(offset, data.size());
    if (!data.empty()) std::memcpy(content_.data() + offset, data.data(), data.size());
  }

 private:
  void read_within(uint64_t offset, ByteSpan out) const override {
    std::memcpy(out.data(), content_.data() + offset, out.size());
  }

  std::string content_;
};

class ZeroBytes final : public ByteSource {
 public:
  using ByteSource::ByteSource;

 private:
  void read_within(uint64_t /*offset*/, ByteSpan out) const override { std::memset(out.data(), 0, out.size()); }
};

class SliceBytes final : public ByteSource {
 public:
  SliceBytes(Bytes whole, uint64_t offset, uint64_t size)
      : ByteSource(whole->name(), size), whole_(std::move(whole)), offset_(offset) {}

  std::optional<FileExtent> extent() const override {
    auto found = whole_->extent();
    if (found) found->offset += offset_;
    return found;
  }

  std::pair<const ByteSource*, uint64_t> origin() const override {
    const auto [source, start] = whole_->origin();
    return {source, start + offset_};
  }

 private:
  void read_within(uint64_t offset, ByteSpan out) const override { whole_->read(offset_ + offset, out); }

  Bytes whole_;
  uint64_t offset_;
};

}  // namespace

void ByteSource::check_range(uint64_t offset, uint64_t size) const {
  if (offset > size_ || size > size_ - offset) {
    fail_damaged("{} is cut off: {} bytes are needed at offset {}, but it ends at {}", name_, size, offset, size_);
  }
}

void ByteSource::read(uint64_t offset, ByteSpan out) const {
  check_range(offset, out.size());
  if (!out.empty()) read_within(offset, out);
}

std::string ByteSource::read_string(uint64_t offset, uint64_t size) const {
  check_range(offset, size);
  std::string text(size, '\0');
  read(offset, as_writable(text));
  return text;
}

void ByteSource::check_size(uint64_t limit) const {
  if (size_ > limit) fail_invalid("{} has {} bytes, past the limit of {} for its kind", name_, size_, limit);
}

std::string ByteSource::read_all(uint64_t limit) const {
  check_size(limit);
  return read_string(0, size_);
}

std::shared_ptr<WritableBytes> memory_bytes(std::string name, std::string content) {
  return std::make_shared<MemoryBytes>(std::move(name), std::move(content));
}

Bytes zero_bytes(uint64_t size) { return std::make_shared<ZeroBytes>("zeros", size); }

Bytes slice(Bytes whole, uint64_t offset, uint64_t size) {
  whole->check_range(offset, size);
  return std::make_shared<SliceBytes>(std::move(whole), offset, size);
}

std::string_view ByteReader::take(uint64_t size) {
  if (size > rest_.size()) fail_damaged("{} is cut off", what_);
  const std::string_view taken = rest_.substr(0, size);
  rest_.remove_prefix(size);
  return taken;
}

uint64_t total_size(const std::vector<Bytes>& parts) {
  uint64_t total = 0;
  for (const Bytes& part : parts) total += part->size();
  return total;
}

bool same_bytes(const Bytes& a, const Bytes& b) {
  constexpr uint64_t kBlockBytes = 256 << 10;
  if (a->size() != b->size()) return false;
  for (uint64_t at = 0; at < a->size(); at += kBlockBytes) {
    const uint64_t size = std::min(kBlockBytes, a->size() - at);
    if (a->read_string(at, size) != b->read_string(at, size)) return false;
  }
  return true;
}

}  // namespace pt2kit
