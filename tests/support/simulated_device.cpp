#include "tests/support/simulated_device.h"

#include "formats/support/fail.h"

namespace pt2kit::test {

std::unique_ptr<RawStream> SimulatedDevice::make_stream(Priority priority) {
  count_call();
  auto stream = std::make_unique<SimulatedStream>(*this);
  stream->is_urgent = priority == Priority::highest;
  return stream;
}

std::unique_ptr<Event> SimulatedDevice::make_event() {
  count_call();
  return std::make_unique<SimulatedEvent>(*this);
}

void SimulatedDevice::wait_for_all() {
  std::unique_lock lock(mutex_);
  const auto queues = queues_;
  lock.unlock();
  ++counts.waits;
  ++counts.stalls;
  for (const auto& queue : queues) queue->run_until(queue->added());
  count_call();
}

Allocation SimulatedDevice::allocate_as(size_t size, bool pinned) {
  constexpr std::align_val_t kAlignment{kAllocationAlignment};
  count_call();
  if (size > (pinned ? pinnable_bytes() : free_bytes()) || (refuses_allocations && !pinned))
    fail_out_of_memory("the simulated device is out of memory");
  auto* memory = static_cast<std::byte*>(::operator new(size, kAlignment));
  std::memset(memory, 0xcd, size);
  ++counts.allocations;
  const std::lock_guard lock(mutex_);
  blocks_[memory] = {size, pinned};
  return {memory, [self = shared_from_this()](std::byte* address) {
            ++self->counts.frees;
            const std::lock_guard freeing(self->mutex_);
            self->blocks_.erase(address);
            ::operator delete(address, kAlignment);
          }};
}

uint64_t SimulatedDevice::live_bytes(bool pinned) const {
  const std::lock_guard lock(mutex_);
  uint64_t total = 0;
  for (const auto& [address, block] : blocks_) total += block.is_pinned == pinned ? block.size : 0;
  return total;
}

uint64_t SimulatedDevice::live_objects() const {
  const std::lock_guard lock(mutex_);
  return blocks_.size() + queues_.size() - queues_.count(default_stream_.queue) + live_events;
}

void SimulatedDevice::count_call() {
  if (calls_until_failure-- == 0) fail_device("an injected failure");
}

bool SimulatedDevice::is_pinned(const std::byte* address, size_t size) const {
  const std::lock_guard lock(mutex_);
  const auto after = blocks_.upper_bound(address);
  const auto block = after == blocks_.begin() ? blocks_.end() : std::prev(after);
  if (block == blocks_.end() || address + size > block->first + block->second.size)
    fail_device("a copy reaches outside device and pinned memory");
  return block->second.is_pinned;
}

bool SimulatedDevice::holds_pinned(const std::byte* address) const {
  const std::lock_guard lock(mutex_);
  const auto after = blocks_.upper_bound(address);
  if (after == blocks_.begin()) return false;
  const auto& [begin, block] = *std::prev(after);
  return block.is_pinned && address < begin + block.size;
}

const SimulatedStream& SimulatedDevice::stream_of(ReaderStream stream) const {
  return stream == nullptr ? default_stream_ : *static_cast<const SimulatedStream*>(stream);
}

void SimulatedDevice::add_queue(const std::shared_ptr<WorkQueue>& queue) {
  const std::lock_guard lock(mutex_);
  queues_.insert(queue);
}

void SimulatedDevice::remove_queue(const std::shared_ptr<WorkQueue>& queue) {
  const std::lock_guard lock(mutex_);
  queues_.erase(queue);
}

}  // namespace pt2kit::test
