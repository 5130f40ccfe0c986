#pragma once

#include <map>
#include <set>

#include "tests/support/simulated_stream.h"

namespace pt2kit::test {

/// What was asked of a device.
struct DeviceCounts {
  /// The bytes that cross the bus, including the arguments of kernels and what a commit reads from pinned memory.
  std::atomic<uint64_t> uploaded, downloaded;
  /// The bytes that were staged in pinned memory instead of the device's.
  std::atomic<uint64_t> spilled;
  std::atomic<uint64_t> copies;  // Clearing memory counts as a copy.
  std::atomic<uint64_t> launches;
  std::atomic<uint64_t> urgent_launches;  // The launches on a stream of a high priority.
  std::atomic<uint64_t> waits;
  /// The waits for the whole device, and the work on streams that wait for the default stream. Both hold up a server.
  std::atomic<uint64_t> stalls;
  std::atomic<uint64_t> allocations, frees, streams;

  void reset() {
    uploaded = downloaded = spilled = copies = launches = urgent_launches = waits = stalls = 0;
    allocations = frees = streams = 0;
  }
};

/// A GPU for machines that have none, made as unforgiving as one may be: memory starts poisoned, threads run in
/// shuffled order, and queued work runs only when something waits. It is never a source of timings.
class SimulatedDevice final : public Accelerator, public std::enable_shared_from_this<SimulatedDevice> {
 public:
  std::string description() const override { return "a simulated device"; }
  int number() const override { return number_; }
  uint32_t resident_blocks() const override { return 3; }
  uint64_t free_bytes() const override { return capacity - live_bytes(false); }
  uint64_t pinnable_bytes() const override { return pinned_capacity - live_bytes(true); }
  Allocation allocate(size_t size) override { return allocate_as(size, false); }
  Allocation allocate_pinned(size_t size) override { return allocate_as(size, true); }
  std::unique_ptr<RawStream> make_stream(Priority priority) override;
  std::unique_ptr<Event> make_event() override;
  std::optional<uint64_t> capture_of(ReaderStream stream) const override { return stream_of(stream).capture; }
  bool is_per_thread(ReaderStream stream) const override { return stream == per_thread_stream; }
  void wait_for_all() override;

  uint64_t live_bytes(bool pinned) const;
  /// Allocations, streams and events.
  uint64_t live_objects() const;
  /// Counts a call, and fails if it is the one chosen.
  void count_call();
  /// Fails unless the range lies in one live allocation.
  bool is_pinned(const std::byte* address, size_t size) const;
  /// Whether the address lies in pinned memory of this device.
  bool holds_pinned(const std::byte* address) const;
  /// Null is the default stream.
  const SimulatedStream& stream_of(ReaderStream stream) const;
  void add_queue(const std::shared_ptr<WorkQueue>& queue);
  void remove_queue(const std::shared_ptr<WorkQueue>& queue);

  uint64_t capacity = uint64_t{1} << 33;
  uint64_t pinned_capacity = uint64_t{1} << 33;
  std::atomic<int64_t> calls_until_failure = -1;
  std::atomic<bool> corrupts_uploads = false;
  /// Makes allocations fail though `free_bytes` shows room, as they do if a server has just taken it.
  std::atomic<bool> refuses_allocations = false;
  /// Makes `wait` return at once, as if the code under test had left it out.
  std::atomic<bool> skips_waits = false;
  ReaderStream per_thread_stream = this;
  DeviceCounts counts;
  std::atomic<uint64_t> live_events = 0;

 private:
  struct Block {
    size_t size;
    bool is_pinned;
  };

  Allocation allocate_as(size_t size, bool pinned);

  static inline std::atomic<int> made = 1000;  // The numbers differ from those of real GPUs.

  int number_ = made++;
  mutable std::mutex mutex_;
  std::map<const std::byte*, Block> blocks_;
  std::set<std::shared_ptr<WorkQueue>> queues_;
  SimulatedStream default_stream_{*this};
};

}  // namespace pt2kit::test
