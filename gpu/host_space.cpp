#include <sys/mman.h>

#include "formats/support/after_fork.h"
#include "formats/support/fail.h"
#include "formats/support/machine.h"
#include "gpu/host_stream.h"
#include "gpu/memory_space.h"

namespace pt2kit {
namespace {

constexpr size_t kHugePageBytes = size_t{2} << 20;

Summary summarize_range(const DeviceView& view, const StridedView& strided, Range range) {
  const size_t width = size_of(view.dtype);
  Summarizer summarizer(view.dtype, static_cast<size_t>(range.count));
  if (strided.axes == 0) {
    summarizer.add(view.base + bytes_of(range.first, view.dtype), static_cast<size_t>(range.count));
  } else {
    for (int64_t at = range.first; at < range.end(); ++at)
      summarizer.add(view.base + static_cast<size_t>(strided.offset_of(at)) * width, 1);
  }
  return summarizer.finish();
}

class HostCommit final : public Commit {
 public:
  explicit HostCommit(Writes writes) : writes_(std::move(writes)) {
    for (const std::vector<Move>& tile : writes_) {
      for (const Move& move : tile) bytes_ += move.bytes();
    }
  }

  void start(std::span<QueuedReads* const> /*reads*/) override {}

  void finish(const Job& job) override {
    has_written_ = !writes_.empty();
    const auto write = [&](size_t index) {
      for (const Move& move : writes_[index]) HostStream().move(move, Direction::scatter);
    };
    // Starting threads would lengthen the pause of a small commit.
    if (bytes_ >= kHugePageBytes) return job.for_each(writes_.size(), write);
    for (size_t index = 0; index < writes_.size(); ++index) write(index);
  }

  void abandon() noexcept override {}
  bool has_written() const override { return has_written_; }

 private:
  Writes writes_;
  uint64_t bytes_ = 0;
  bool has_written_ = false;
};

class HostSpace final : public MemorySpace {
 public:
  std::string description() const override { return cpu_model(); }
  uint64_t free_bytes() const override { return available_memory_bytes(); }

  // Mapped rather than taken from the heap, so that freeing gives it back and huge pages can cut the faults.
  Allocation allocate(size_t size) override {
    const size_t mapped = std::max<size_t>(size, 1) + (size >= kHugePageBytes ? kHugePageBytes : 0);
    void* memory = mmap(nullptr, mapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED)
      fail_errno("allocate", fmt::format("{} bytes of host memory", size));  // NOLINT(performance-no-int-to-ptr)
    Allocation whole(static_cast<std::byte*>(memory), [mapped](std::byte* address) { munmap(address, mapped); });
    if (size < kHugePageBytes) return {whole, whole.get()};
    std::byte* aligned =
        whole.get() + (kHugePageBytes - reinterpret_cast<uintptr_t>(memory) % kHugePageBytes) % kHugePageBytes;
    madvise(aligned, size, MADV_HUGEPAGE);
    return {whole, aligned};
  }

  std::shared_ptr<Stream> stream() override { return std::make_shared<HostStream>(); }
  void finish() override {}
  void abandon() noexcept override {}
  void read(const std::byte* from, ByteSpan out) override { std::memcpy(out.data(), from, out.size()); }

  void copy(std::byte* to, const std::byte* from, size_t size, const Job& job) override {
    const std::vector<Range> parts = cut({0, static_cast<int64_t>(size)}, Stream::kLargestTile);
    job.for_each(parts.size(), [&](size_t index) {
      std::memcpy(to + parts[index].first, from + parts[index].first, static_cast<size_t>(parts[index].count));
    });
  }

  void summarize(std::span<const DeviceView> views, const Job& job, const SummaryReport& report) override {
    for (size_t i = 0; i < views.size(); ++i) {
      const StridedView strided = strided_view(views[i].layout);
      const std::vector<Range> ranges = cut({0, views[i].layout.count()}, 8 * kChunkElements);
      std::vector<Summary> parts(ranges.size());
      job.for_each(ranges.size(), [&](size_t part) { parts[part] = summarize_range(views[i], strided, ranges[part]); });
      Summary total;
      for (const Summary& part : parts) total.merge(part);
      report(i, total);
    }
  }

  // The kernel's clearing of fresh pages would take a seventh of a sparse delta's time, so the first blocks are kept.
  StagingBlock take_staging(uint64_t least, uint64_t wanted) override {
    constexpr uint64_t kWorthAsking = uint64_t{8} << 20;
    constexpr uint64_t kMostKeptBytes = uint64_t{96} << 20;
    const std::lock_guard lock(mutex_);
    uint64_t kept_bytes = 0;
    for (const StagingBlock& block : kept_) {
      if (block.size >= least && block.is_idle()) return block;
      kept_bytes += block.size;
    }
    const uint64_t size = wanted > kWorthAsking ? std::min(wanted, free_bytes()) : wanted;
    if (size < least) fail_out_of_memory("the host has {} bytes free", size);
    StagingBlock block{allocate(size), size};
    if (kept_bytes + size <= kMostKeptBytes) kept_.push_back(block);
    return block;
  }

  void free_idle_staging() override {
    const std::lock_guard lock(mutex_);
    std::erase_if(kept_, std::mem_fn(&StagingBlock::is_idle));
  }

  std::unique_ptr<Commit> plan_commit(Writes writes, Staging& /*staging*/) override {
    return std::make_unique<HostCommit>(std::move(writes));
  }
  QueuedReads* queued_reads() override { return nullptr; }
  std::shared_ptr<DeviceReader> reader() override { return nullptr; }

 private:
  std::mutex mutex_;
  std::vector<StagingBlock> kept_;
  /// Another thread may have been changing the list at the fork, so the child abandons it.
  AfterFork after_fork_{[this] {
    std::construct_at(&mutex_);
    std::construct_at(&kept_);
  }};
};

}  // namespace

std::shared_ptr<MemorySpace> make_host_space() { return std::make_shared<HostSpace>(); }

}  // namespace pt2kit
