#include "gpu/memory_bytes.h"

#include "formats/tensor/device_bytes.h"

namespace pt2kit {
namespace {

class HostBytes final : public ByteSource {
 public:
  HostBytes(std::string name, std::shared_ptr<const std::byte> memory, uint64_t size)
      : ByteSource(std::move(name), size), memory_(std::move(memory)) {}

  const std::byte* memory() const override { return memory_.get(); }

 private:
  void read_within(uint64_t offset, ByteSpan out) const override {
    std::copy_n(memory_.get() + offset, out.size(), out.data());
  }

  std::shared_ptr<const std::byte> memory_;
};

class GpuBytes final : public DeviceBytes {
 public:
  GpuBytes(std::string name, std::shared_ptr<DeviceReader> reader, std::shared_ptr<const std::byte> memory,
           uint64_t size)
      : DeviceBytes(std::move(name), size), reader_(std::move(reader)), memory_(std::move(memory)) {}

  /// A kernel faults on a word that is not aligned, so such a tensor is read only as bytes.
  std::optional<GpuTensor> tensor(DType dtype, const Layout& layout) const {
    auto* const base = const_cast<std::byte*>(memory_.get()) + bytes_of(layout.offset, dtype);
    if (reinterpret_cast<uintptr_t>(base) % size_of(component_of(dtype)) != 0) return std::nullopt;
    return GpuTensor{reader_.get(), {base, dtype, {layout.shape, layout.strides}}};
  }

  bool read_view(DType dtype, const Layout& layout, Range range, DType to, std::byte* out,
                 CastTally* tally) const override {
    const std::optional<GpuTensor> source = tensor(dtype, layout);
    if (!source || !can_convert_on_gpu(dtype, to)) return false;
    for (const Range piece : cut(range, static_cast<int64_t>(DeviceStream::kLargestDownload / size_of(to)))) {
      Download part{source->view, piece, to, tally != nullptr};
      reader_->download({&part, 1}, [&] {
        std::memcpy(out + bytes_of(piece.first - range.first, to), part.values, bytes_of(piece.count, to));
      });
      if (tally != nullptr) tally->merge(part.tally);
    }
    return true;
  }

 private:
  void read_within(uint64_t offset, ByteSpan out) const override { reader_->read(memory_.get() + offset, out); }

  std::shared_ptr<DeviceReader> reader_;
  std::shared_ptr<const std::byte> memory_;
};

}  // namespace

Bytes bytes_in_memory(std::string name, std::shared_ptr<DeviceReader> reader, std::shared_ptr<const std::byte> memory,
                      uint64_t size) {
  if (!reader) return std::make_shared<HostBytes>(std::move(name), std::move(memory), size);
  return std::make_shared<GpuBytes>(std::move(name), std::move(reader), std::move(memory), size);
}

std::optional<GpuTensor> gpu_tensor_of(const Tensor& tensor) {
  const auto* const bytes = static_cast<const GpuBytes*>(tensor.device_bytes());
  return bytes == nullptr ? std::nullopt : bytes->tensor(tensor.dtype, tensor.pieces[0].layout);
}

}  // namespace pt2kit
