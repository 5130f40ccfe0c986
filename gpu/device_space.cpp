#include "formats/support/fail.h"
#include "gpu/device_reader.h"
#include "gpu/device_stats.h"
#include "gpu/memory_space.h"
#include "gpu/queued_reads.h"
#include "gpu/staging_pool.h"
#include "gpu/stream_ring.h"

namespace pt2kit {
namespace {

/// A commit on a GPU is one launch over a table that is already on the device, and one wait.
class DeviceCommit final : public Commit {
 public:
  DeviceCommit(RawStream& stream, CommitKernel kernel, uint32_t blocks)
      : stream_(stream), kernel_(kernel), blocks_(blocks) {}

  void start(std::span<QueuedReads* const> reads) override {
    for (QueuedReads* queued : reads) queued->put_before(stream_);
    if (blocks_ == 0) return;
    stream_.launch(kernel_, blocks_);
    has_written_ = true;
  }

  void finish(const Job& /*job*/) override { stream_.wait(); }

  void abandon() noexcept override {
    try {
      stream_.wait();
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the caller is reporting an earlier failure.
    }
  }

  bool has_written() const override { return has_written_; }

 private:
  RawStream& stream_;
  Kernel kernel_;
  uint32_t blocks_;
  bool has_written_ = false;
};

/// A stream for each thread, and a few whose work runs meanwhile. More threads than this cannot outrun the bus.
size_t streams_for(unsigned threads) { return std::clamp(threads, 1U, 16U) + std::clamp(threads, 1U, 4U); }

class DeviceSpace final : public MemorySpace {
 public:
  DeviceSpace(std::shared_ptr<Accelerator> accelerator, unsigned threads)
      : accelerator_(std::move(accelerator)),
        reads_(std::make_shared<QueuedReads>(accelerator_)),
        staging_(*accelerator_),
        workers_(*accelerator_, streams_for(threads), Stream::kLargestWrite),
        reader_(std::make_shared<DeviceReader>(accelerator_, 1)),
        commit_stream_(accelerator_->make_stream(Priority::highest)) {}

  std::string description() const override { return accelerator_->description(); }
  uint64_t free_bytes() const override { return accelerator_->free_bytes(); }
  Allocation allocate(size_t size) override { return accelerator_->allocate(std::max<size_t>(size, 1)); }

  std::shared_ptr<Stream> stream() override { return workers_.borrow(); }
  void finish() override { workers_.finish(); }
  void abandon() noexcept override { workers_.abandon(); }

  void read(const std::byte* from, ByteSpan out) override { reader_->read(from, out); }

  void copy(std::byte* to, const std::byte* from, size_t size, const Job& /*job*/) override {
    reader_->with_stream([&](DeviceStream& stream) {
      stream.raw().copy(to, from, size);
      stream.wait();
    });
  }

  void summarize(std::span<const DeviceView> views, const Job& /*job*/, const SummaryReport& report) override {
    reader_->with_stream([&](DeviceStream& stream) {
      for (size_t done = 0; done < views.size(); done += kSummariesAtOnce) {
        summarize_on_device(stream, views.subspan(done, std::min(kSummariesAtOnce, views.size() - done)),
                            [&](size_t index, const Summary& summary) { report(done + index, summary); });
      }
    });
  }

  StagingBlock take_staging(uint64_t least, uint64_t wanted) override { return staging_.take(least, wanted); }
  void free_idle_staging() override { staging_.free_idle(); }

  std::unique_ptr<Commit> plan_commit(Writes writes, Staging& staging) override {
    std::vector<Move> table;
    uint64_t most_work = 0;
    for (const std::vector<Move>& tile : writes) {
      table.insert(table.end(), tile.begin(), tile.end());
      for (const Move& move : tile) most_work = std::max(most_work, move.work());
    }
    if (table.empty()) return std::make_unique<DeviceCommit>(*commit_stream_, CommitKernel{}, 0);
    std::byte* uploaded = staging.reserve(std::span(table).size_bytes());
    stream()->upload(uploaded, std::as_bytes(std::span(table)));
    staging_.keep_spare(staging);
    // There are enough rounds of blocks that the last round hardly counts, and few enough that small moves leave few
    // blocks idle.
    constexpr uint64_t kRounds = 16;
    const auto blocks_each = static_cast<uint32_t>(
        std::min<uint64_t>(accelerator_->blocks_for(most_work),
                           divide_up<uint64_t>(kRounds * accelerator_->resident_blocks(), table.size())));
    return std::make_unique<DeviceCommit>(*commit_stream_, CommitKernel{reinterpret_cast<Move*>(uploaded), blocks_each},
                                          blocks_each * static_cast<uint32_t>(table.size()));
  }

  QueuedReads* queued_reads() override { return reads_.get(); }
  std::shared_ptr<DeviceReader> reader() override { return reader_; }

 private:
  std::shared_ptr<Accelerator> accelerator_;
  std::shared_ptr<QueuedReads> reads_;
  StagingPool staging_;
  StreamRing workers_;
  /// The reader has a stream of its own, so that a worker may use it while holding another stream.
  std::shared_ptr<DeviceReader> reader_;
  std::unique_ptr<RawStream> commit_stream_;
};

}  // namespace

std::shared_ptr<MemorySpace> make_device_space(std::shared_ptr<Accelerator> accelerator, unsigned threads) {
  return std::make_shared<DeviceSpace>(std::move(accelerator), threads);
}

}  // namespace pt2kit
