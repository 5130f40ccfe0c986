#include "gpu/memory_bytes.h"

namespace pt2kit {
namespace {

class SpaceBytes final : public ByteSource {
 public:
  SpaceBytes(std::string name, std::shared_ptr<MemorySpace> space, std::shared_ptr<const std::byte> memory,
             uint64_t size)
      : ByteSource(std::move(name), size), space_(std::move(space)), memory_(std::move(memory)) {}

  const std::byte* memory() const override { return space_->is_host() ? memory_.get() : nullptr; }

 private:
  void read_within(uint64_t offset, ByteSpan out) const override { space_->read(memory_.get() + offset, out); }

  std::shared_ptr<MemorySpace> space_;
  std::shared_ptr<const std::byte> memory_;
};

}  // namespace

Bytes bytes_in_space(std::string name, std::shared_ptr<MemorySpace> space, std::shared_ptr<const std::byte> memory,
                     uint64_t size) {
  return std::make_shared<SpaceBytes>(std::move(name), std::move(space), std::move(memory), size);
}

}  // namespace pt2kit
