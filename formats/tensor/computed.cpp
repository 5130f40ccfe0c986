#include "formats/tensor/computed.h"

#include "formats/io/buffer.h"
#include "formats/support/fail.h"

namespace pt2kit {
namespace {

class ComputedBytes final : public ByteSource {
 public:
  ComputedBytes(std::string name, uint64_t size, uint64_t width, std::function<void(Range, std::byte*)> make)
      : ByteSource(std::move(name), size), width_(width), make_(std::move(make)) {}

 private:
  void read_within(uint64_t offset, ByteSpan out) const override {
    const uint64_t first = offset / width_;
    const uint64_t count = divide_up(offset + out.size(), width_) - first;
    const Range range{static_cast<int64_t>(first), static_cast<int64_t>(count)};
    if (count * width_ == out.size()) return make_(range, out.data());
    const Buffer elements(count * width_);
    make_(range, elements.data());
    std::memcpy(out.data(), elements.data() + offset % width_, out.size());
  }

  uint64_t width_;
  std::function<void(Range, std::byte*)> make_;
};

}  // namespace

Tensor computed_tensor(std::string name, DType dtype, Shape shape, std::function<void(Range, std::byte*)> make) {
  const uint64_t size = bytes_of(element_count(shape), dtype);
  return Tensor::view(dtype, std::make_shared<ComputedBytes>(std::move(name), size, size_of(dtype), std::move(make)),
                      Layout::row_major(std::move(shape)));
}

}  // namespace pt2kit
