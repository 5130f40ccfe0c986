#pragma once

#include <vector>

#include "gpu/device_view.h"
#include "gpu/stream.h"
#include "gpu/task_batches.h"

namespace pt2kit {

/// A range of a tensor on a GPU, as the host wants it.
struct Download {
  DeviceView view;
  Range range;
  DType dtype = DType::uint8;
  bool is_counted = true;

  // The download sets these two.
  const std::byte* values = nullptr;
  CastTally tally = {};

  /// The room that the values take among those of other downloads.
  size_t room() const;
};

/// Whether a GPU can turn values of one dtype into another, or copy them.
inline bool can_convert_on_gpu(DType from, DType to) { return from == to || has_cast_kernel(from, to); }

/// A stream with pinned memory of its own. It waits only when that memory, or its room for tasks and results, is used
/// up. Copies start at once, and tasks wait to be launched together with the tasks of the stream's later holders.
class DeviceStream final : public Stream {
 public:
  static constexpr size_t kLargestDownload = 2 * kLargestTile;
  static constexpr size_t kResultBytes = 16 * 1024;
  static constexpr size_t kTableBytes = 256 * 1024;
  static constexpr size_t kDeviceBytes = kResultBytes + kTableBytes + kLargestTile + kLargestWrite;
  /// `transfer_bytes` is `kLargestWrite`, or `kLargestDownload` for a stream that may be asked to `download`.
  static constexpr size_t pinned_bytes(size_t transfer_bytes) { return kResultBytes + kTableBytes + transfer_bytes; }

  /// The memory must have the sizes above, and must outlive the stream.
  DeviceStream(Accelerator& accelerator, std::byte* pinned, std::byte* device);

  /// Says that the work from now on does not depend on the earlier work, as that of a new holder does not.
  void begin_independent_work();

  std::byte* scratch() override;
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
  void measure(DType word, const Move& move, const Report<Distance>& report) override;
  std::vector<ComparedChunk> compare(DType dtype, const std::byte* before, const std::byte* after, int64_t count,
                                     std::byte* room) override;
  void read(const std::byte* from, ByteSpan out) override;
  void wait() override;

  /// Casts the parts on the GPU, and brings them into pinned memory with one wait. They stay there until the stream's
  /// next work. Together they may take `kLargestDownload` bytes of room.
  void download(std::span<Download> parts);
  /// Reads at most a tile into pinned memory, where it stays until the stream's next work.
  const std::byte* fetch(const std::byte* from, size_t size);
  /// The driver's stream, for work that this class has no method for. Every task so far is launched first.
  RawStream& raw();
  /// Waits as far as it can, and drops the tasks and the reports.
  void abandon() noexcept;

 private:
  // The pinned and the device's memory both begin with the results and then the tables.
  static constexpr size_t kBuffersOffset = kResultBytes + kTableBytes;

  std::byte* take_pinned(size_t size);
  void make_room_for_task(size_t result_bytes);
  void queue(const GpuTask& task, uint32_t blocks);
  /// Queues `make_task(address)`, for the address of a zeroed `Result` that is reported once the stream has waited.
  template <typename Result, typename MakeTask>
  void queue_for(const MakeTask& make_task, uint32_t blocks, const Report<Result>& report);
  void convert(std::byte* to, const DeviceView& from, Range range, DType dtype, const Report<CastTally>& report);
  void count(const std::byte* values, int64_t count, DType dtype, const Report<CastTally>& report);

  Accelerator& accelerator_;
  std::byte* pinned_;
  std::byte* device_;
  size_t pinned_used_ = 0;
  size_t results_used_ = 0;
  size_t tables_used_ = 0;
  bool has_work_ = false;
  bool holder_uses_scratch_ = false;
  bool tasks_use_scratch_ = false;  // Whether a task that is not launched yet may use the scratch memory.
  TaskBatches tasks_;
  std::vector<std::function<void()>> reports_;
  std::unique_ptr<RawStream> raw_;
};

}  // namespace pt2kit
