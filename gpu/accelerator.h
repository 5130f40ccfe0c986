#pragma once

// The interface through which pt2kit uses a GPU. CUDA implements it, a stub refuses in builds with no toolkit, and the
// tests simulate it.

#include <algorithm>
#include <memory>
#include <optional>
#include <string>

#include "gpu/allocation.h"
#include "gpu/kernels/kernel.h"

namespace pt2kit {

/// A stream that a reader of the weights owns: for CUDA, a `cudaStream_t`.
using ReaderStream = void*;

/// A point in a reader's stream.
class Event {
 public:
  Event() = default;
  Event(const Event&) = delete;
  Event& operator=(const Event&) = delete;
  virtual ~Event() = default;

  /// Moves the point to after all that the stream now holds. It does not wait.
  virtual void record(ReaderStream stream) = 0;
  virtual bool has_passed() const = 0;
  virtual void wait() const = 0;
};

/// One of the driver's streams: a queue of work that runs in order, later. One thread at a time may use it.
class RawStream {
 public:
  RawStream() = default;
  RawStream(const RawStream&) = delete;
  RawStream& operator=(const RawStream&) = delete;
  /// Waits for what is queued.
  virtual ~RawStream() = default;

  /// Each side is device memory, or pinned memory that stays untouched until `wait` returns.
  virtual void copy(std::byte* to, const std::byte* from, size_t size) = 0;
  virtual void zero(std::byte* device, size_t size) = 0;
  /// Runs `blocks` blocks of `kBlockThreads` threads. If the launch fails, no block runs.
  virtual void launch(const Kernel& kernel, uint32_t blocks) = 0;
  /// Holds later work back until the event's present point has passed. The event may belong to another GPU.
  virtual void follow(const Event& event) = 0;
  virtual void wait() = 0;
};

/// Which stream's blocks run first, when a GPU has more work than it can start.
enum class Priority : uint8_t { lowest, highest };

class Accelerator {
 public:
  Accelerator() = default;
  Accelerator(const Accelerator&) = delete;
  Accelerator& operator=(const Accelerator&) = delete;
  virtual ~Accelerator() = default;

  virtual std::string description() const = 0;
  /// The GPU's index. Two objects of one index can read each other's memory.
  virtual int number() const = 0;
  /// Enough blocks to fill the device.
  virtual uint32_t resident_blocks() const = 0;
  virtual uint64_t free_bytes() const = 0;
  virtual uint64_t pinnable_bytes() const = 0;
  virtual Allocation allocate(size_t size) = 0;
  /// Host memory that copies and kernels can both reach.
  virtual Allocation allocate_pinned(size_t size) = 0;
  virtual std::unique_ptr<RawStream> make_stream(Priority priority) = 0;
  virtual std::unique_ptr<Event> make_event() = 0;

  /// The number of the capture, while the stream's work goes into a CUDA graph and does not run. Each capture has its
  /// own number.
  virtual std::optional<uint64_t> capture_of(ReaderStream stream) const = 0;
  /// Whether the handle means another stream in each thread.
  virtual bool is_per_thread(ReaderStream stream) const = 0;
  /// Waits for every stream of the device, whoever owns it.
  virtual void wait_for_all() = 0;

  /// Enough blocks to give each of `threads` threads its own work, but no more than fill the device.
  uint32_t blocks_for(uint64_t threads) const {
    return static_cast<uint32_t>(
        std::clamp<uint64_t>((threads + kBlockThreads - 1) / kBlockThreads, 1, resident_blocks()));
  }
};

/// Opens a GPU and loads every kernel. Fails with the cause if there is no driver or no such GPU.
std::shared_ptr<Accelerator> open_cuda(int index);

/// Ten times the major version plus the minor, as 90 for an H100. It starts no context, and fails as `open_cuda` does.
int cuda_capability(int index);

/// The GPU that a bare "cuda" means to the calling thread. It is 0 if there is none.
int current_cuda_index();

}  // namespace pt2kit
