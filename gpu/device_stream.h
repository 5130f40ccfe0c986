#pragma once

#include <vector>

#include "gpu/accelerator.h"
#include "gpu/stream.h"

namespace pt2kit {

/// A stream with pinned memory of its own. It waits only when that memory, or its room for results, is used up.
class DeviceStream final : public Stream {
 public:
  static constexpr size_t kResultBytes = 16 * 1024;
  static constexpr size_t kPinnedBytes = kLargestWrite + kResultBytes;
  static constexpr size_t kDeviceBytes = kLargestTile + kLargestWrite + kResultBytes;

  /// The memory must have the sizes above, and must outlive the stream.
  DeviceStream(Accelerator& accelerator, std::byte* pinned, std::byte* device);

  std::byte* scratch() override { return device_; }
  std::byte* lend(size_t size, const Producer& produce) override;
  void write(std::byte* to, size_t size, const Producer& produce) override;
  void write_verified(std::byte* to, size_t size, const Producer& produce) override;
  void write_cast(std::byte* to, const Tensor& source, Range range, DType dtype,
                  const Report<CastTally>& report) override;
  void move(const Move& move, Direction direction) override;
  void take_steps(DType word, std::span<const ChunkSteps> chunks, const Report<StepTally>& report) override;
  void step_words(DType word, const Move& steps, int64_t position_shift, const Report<StepTally>& report) override;
  void checksum(const Move& move, Summed summed, const Report<MemoryChecksum>& report) override;
  void merge(DType dtype, const LowRankMerge& merge, const Report<MergeTally>& report) override;
  void measure(DType word, const std::byte* before, const std::byte* after, uint32_t count,
               const Report<Distance>& report) override;
  void read(const std::byte* from, ByteSpan out) override;
  void wait() override;

  /// Reads at most a tile into pinned memory, where it stays until the stream's next work.
  const std::byte* fetch(const std::byte* from, size_t size);
  /// The driver's stream, for work that this class has no method for.
  RawStream& raw();
  /// Waits as far as it can, and drops the reports.
  void abandon() noexcept;

 private:
  std::byte* take_pinned(size_t size);
  std::byte* device_results() const { return device_ + kLargestTile + kLargestWrite; }
  /// Launches `make_kernel(address)`, for the address of a zeroed `Result` that is reported once the stream has waited.
  template <typename Result, typename MakeKernel>
  void launch_for(const MakeKernel& make_kernel, uint32_t blocks, const Report<Result>& report);

  Accelerator& accelerator_;
  std::byte* pinned_;
  std::byte* device_;
  size_t pinned_used_ = 0;
  size_t results_used_ = 0;
  bool has_work_ = false;
  std::vector<std::function<void()>> reports_;
  std::unique_ptr<RawStream> raw_;
};

}  // namespace pt2kit
