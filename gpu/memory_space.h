#pragma once

#include "formats/numeric/summary.h"
#include "formats/support/job.h"
#include "formats/tensor/device.h"
#include "gpu/device_view.h"
#include "gpu/staging.h"
#include "gpu/stream.h"

namespace pt2kit {

class Accelerator;
class DeviceReader;
class QueuedReads;

/// The scatters from staging into live weights, grouped by tile. Two scatters of one tile may write the same value to
/// the same position. No other scatters overlap.
using Writes = std::vector<std::vector<Move>>;

/// Writes that are ready to run. They may be run again after a failure that wrote nothing.
class Commit {
 public:
  Commit() = default;
  Commit(const Commit&) = delete;
  Commit& operator=(const Commit&) = delete;
  virtual ~Commit() = default;

  /// A GPU queues its writes behind the readers' work. The host does nothing yet.
  virtual void start(std::span<QueuedReads* const> reads) = 0;
  /// A GPU waits for its writes, and so for the readers' work too. The host makes its writes.
  virtual void finish(const Job& job) = 0;
  /// After a failure, waits as far as it can for what was started.
  virtual void abandon() noexcept = 0;
  /// Whether any weight may have changed.
  virtual bool has_written() const = 0;
};

/// The memory of the host or of one GPU. Threads may work on distinct ranges at once, each in a stream.
class MemorySpace {
 public:
  using SummaryReport = std::function<void(size_t index, const Summary&)>;

  MemorySpace() = default;
  MemorySpace(const MemorySpace&) = delete;
  MemorySpace& operator=(const MemorySpace&) = delete;
  virtual ~MemorySpace() = default;

  virtual std::string description() const = 0;
  virtual uint64_t free_bytes() const = 0;
  virtual Allocation allocate(size_t size) = 0;

  /// Borrows a stream. This waits if all streams are taken, so a thread must hold only one.
  virtual std::shared_ptr<Stream> stream() = 0;
  /// Waits for the work of all streams, and makes their reports.
  virtual void finish() = 0;
  /// Waits for work that a failed operation left behind, and drops its reports.
  virtual void abandon() noexcept = 0;

  // Each of the next methods has finished its work when it returns.
  virtual void read(const std::byte* from, ByteSpan out) = 0;
  virtual void copy(std::byte* to, const std::byte* from, size_t size, const Job& job) = 0;
  /// Summarizes views, which must have real dtypes and must not be empty.
  virtual void summarize(std::span<const DeviceView> views, const Job& job, const SummaryReport& report) = 0;

  /// Gives `Staging` a block of at least `least` bytes. If a block must be allocated and there is room, it has `wanted`
  /// bytes.
  virtual StagingBlock take_staging(uint64_t least, uint64_t wanted) = 0;
  virtual void free_idle_staging() = 0;
  /// The result may be used once the space has finished, and as long as the space and `staging` live.
  virtual std::unique_ptr<Commit> plan_commit(Writes writes, Staging& staging) = 0;
  /// The readers' queued work, or null for the host.
  virtual QueuedReads* queued_reads() = 0;
  /// The reader of a GPU's memory, or null for the host.
  virtual std::shared_ptr<DeviceReader> reader() = 0;
  bool is_host() { return queued_reads() == nullptr; }
};

std::shared_ptr<MemorySpace> make_host_space();
/// `threads` is how many will work at once.
std::shared_ptr<MemorySpace> make_device_space(std::shared_ptr<Accelerator> accelerator, unsigned threads);
/// Opens the host's space or a CUDA device's. It never falls back from one to the other.
std::shared_ptr<MemorySpace> open_space(const Device& device, unsigned threads);

/// Gives a bare "cuda" the index of the calling thread's GPU, and leaves any other device as it is.
std::string with_current_gpu(const std::string& device);

}  // namespace pt2kit
