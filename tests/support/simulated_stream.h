#pragma once

#include <atomic>
#include <deque>
#include <functional>
#include <mutex>

#include "gpu/accelerator.h"

namespace pt2kit::test {

class SimulatedDevice;

/// Work that runs as late as it may: only when something waits for it.
class WorkQueue {
 public:
  void add(std::function<void()> work);
  /// How much has ever been added, and how much of that has run.
  uint64_t added() const { return added_; }
  uint64_t done() const { return done_; }
  void run_until(uint64_t count);

 private:
  std::mutex mutex_;
  std::deque<std::function<void()>> waiting_;
  std::atomic<uint64_t> added_ = 0;
  std::atomic<uint64_t> done_ = 0;
};

/// A pointer to one is its `ReaderStream`.
class SimulatedStream final : public RawStream {
 public:
  explicit SimulatedStream(SimulatedDevice& device);
  ~SimulatedStream() override;

  void copy(std::byte* to, const std::byte* from, size_t size) override;
  void zero(std::byte* device, size_t size) override;
  void launch(const Kernel& kernel, uint32_t blocks) override;
  void follow(const Event& event) override;
  void wait() override;

  SimulatedDevice& device;
  const std::shared_ptr<WorkQueue> queue = std::make_shared<WorkQueue>();
  std::optional<uint64_t> capture;
  bool is_urgent = false;
  /// Whether the stream's work waits for the default stream's, as that of a CUDA stream with no flags does.
  bool is_blocking = false;

 private:
  void add(std::function<void()> work);
};

class SimulatedEvent final : public Event {
 public:
  explicit SimulatedEvent(SimulatedDevice& device);
  ~SimulatedEvent() override;

  void record(ReaderStream stream) override;
  bool has_passed() const override;
  void wait() const override;
  /// Runs the work up to the present point.
  std::function<void()> arrival() const;

 private:
  SimulatedDevice& device_;
  std::shared_ptr<WorkQueue> queue_ = std::make_shared<WorkQueue>();
  uint64_t point_ = 0;
};

}  // namespace pt2kit::test
