#include "tests/support/simulated_stream.h"

#include "formats/support/fail.h"
#include "tests/support/simulated_device.h"
#include "tests/support/simulated_grid.h"

namespace pt2kit::test {

void WorkQueue::add(std::function<void()> work) {
  const std::lock_guard lock(mutex_);
  waiting_.push_back(std::move(work));
  ++added_;
}

void WorkQueue::run_until(uint64_t count) {
  const std::lock_guard lock(mutex_);
  for (; done_ < count; ++done_, waiting_.pop_front()) waiting_.front()();
}

SimulatedStream::SimulatedStream(SimulatedDevice& owner) : device(owner) {
  device.add_queue(queue);
  ++device.counts.streams;
}

SimulatedStream::~SimulatedStream() {
  queue->run_until(queue->added());
  device.remove_queue(queue);
}

void SimulatedStream::add(std::function<void()> work) {
  if (is_blocking) {
    ++device.counts.stalls;
    queue->add([other = device.stream_of(nullptr).queue] { other->run_until(other->added()); });
  }
  queue->add(std::move(work));
}

void SimulatedStream::copy(std::byte* to, const std::byte* from, size_t size) {
  device.count_call();
  const bool to_host = device.is_pinned(to, size);
  const bool from_host = device.is_pinned(from, size);
  ++device.counts.copies;
  if (to_host != from_host) (to_host ? device.counts.downloaded : device.counts.uploaded) += size;
  if (to_host && from_host) device.counts.spilled += size;
  add([=] { std::memcpy(to, from, size); });
  if (device.corrupts_uploads && from_host && size > 0) add([=] { to[size / 2] ^= std::byte{1}; });
}

void SimulatedStream::zero(std::byte* memory, size_t size) {
  device.count_call();
  if (device.is_pinned(memory, size)) fail_device("pinned memory is cleared as if it were the device's");
  ++device.counts.copies;
  add([=] { std::memset(memory, 0, size); });
}

void SimulatedStream::launch(const Kernel& kernel, uint32_t blocks) {
  device.count_call();
  if (blocks == 0) fail_device("a launch of no blocks");
  ++device.counts.launches;
  device.counts.uploaded += std::visit([](const auto& body) { return sizeof(body); }, kernel);
  device.counts.urgent_launches += is_urgent ? 1 : 0;
  add([&owner = device, kernel, blocks] {
    const auto* commit = std::get_if<CommitKernel>(&kernel);
    for (uint32_t i = 0; commit != nullptr && i < blocks / commit->blocks_each; ++i) {
      if (owner.holds_pinned(commit->table[i].packed)) owner.counts.uploaded += commit->table[i].bytes();
    }
    run_grid(kernel, blocks);
  });
}

void SimulatedStream::follow(const Event& event) {
  device.count_call();
  add(static_cast<const SimulatedEvent&>(event).arrival());
}

void SimulatedStream::wait() {
  if (capture) fail_device("a stream is waited for while it is captured");
  ++device.counts.waits;
  if (!device.skips_waits) queue->run_until(queue->added());
  device.count_call();
}

SimulatedEvent::SimulatedEvent(SimulatedDevice& device) : device_(device) { ++device_.live_events; }
SimulatedEvent::~SimulatedEvent() { --device_.live_events; }

void SimulatedEvent::record(ReaderStream handle) {
  device_.count_call();
  const SimulatedStream& stream = device_.stream_of(handle);
  if (&stream.device != &device_) fail_device("the stream is another device's");
  if (stream.capture) fail_device("an event is recorded into a graph");
  queue_ = stream.queue;
  point_ = queue_->added();
}

bool SimulatedEvent::has_passed() const {
  device_.count_call();
  return queue_->done() >= point_;
}

void SimulatedEvent::wait() const {
  ++device_.counts.waits;
  queue_->run_until(point_);
  device_.count_call();
}

std::function<void()> SimulatedEvent::arrival() const {
  return [queue = queue_, point = point_] { queue->run_until(point); };
}

}  // namespace pt2kit::test
