#include "lib/resident/direct_sink.h"

#include <algorithm>
#include <deque>
#include "formats/io/buffer.h"
#include "formats/numeric/checksums.h"
#include "lib/edit/storage_plan.h"

namespace pt2kit {
namespace {

/// The tiles that some edits change.
class DirectWrites final : public Commit {
 public:
  /// If `is_counted` is set, the edits add what they meet to the plan's changes, which must then outlive this object.
  DirectWrites(const LiveWeights& live, const Plan& plan, bool is_counted) {
    for (auto& [index, edits] : plan.edits_by_storage()) {
      const StoragePlan& content = contents_.emplace_back(live.target.storages[index].bytes,
                                                          is_counted ? std::move(edits) : uncounted(std::move(edits)));
      for (const StoragePlan::Tile& tile : content.changed_tiles(256 << 10))
        tasks_.push_back({index, &content, tile, live.storages.at(index).memory.get() + tile.offset});
    }
  }

  /// Runs the edits, and finds what they will do to the memory checksums.
  void rehearse(std::map<size_t, ChecksumUpdate>& checksums, const Job& job) const {
    for (const Task& task : tasks_) {
      if (const auto [update, is_first] = checksums.try_emplace(task.storage); is_first)
        update->second.is_new = task.content->overwrites_all();
    }
    job.for_each(tasks_.size(), [&](size_t index) {
      const Task& task = tasks_[index];
      const Buffer values(task.tile.size);
      task.content->produce(task.tile, values.data());
      ChecksumUpdate& checksum = checksums.at(task.storage);
      checksum.sum += memory_checksum(task.address, values.data(), values.size());
      if (!checksum.is_new) checksum.sum -= memory_checksum(task.address, task.address, values.size());
    });
  }

  void start(std::span<QueuedReads* const> /*reads*/) override {}

  void finish(const Job& job) override {
    job.for_each(tasks_.size(), [&](size_t index) {
      const Task& task = tasks_[index];
      const Buffer values(task.tile.size);
      task.content->produce(task.tile, values.data());
      has_written_ = true;
      std::memcpy(task.address, values.data(), values.size());
    });
  }

  void abandon() noexcept override {}
  bool has_written() const override { return has_written_; }

 private:
  struct Task {
    size_t storage;
    const StoragePlan* content;
    StoragePlan::Tile tile;
    std::byte* address;
  };

  std::deque<StoragePlan> contents_;
  std::vector<Task> tasks_;
  std::atomic<bool> has_written_ = false;
};

}  // namespace

bool DirectSink::is_possible(Operation& operation, const LiveWeights& live, const DeltaPaths& deltas) {
  const bool is_on_host = live.bytes_by_device.size() == 1 && live.bytes_by_device.contains("cpu");
  if (!is_on_host || !live.sliced.empty()) return false;
  const void* block = live.storages.begin()->second.memory.get();
  return std::ranges::all_of(deltas, [&](const Path& path) {
    const std::shared_ptr<const Loan>& loan = locate(operation, path).loan;
    return loan && loan->is_on_host && !loan->overlaps(block, live.bytes_by_device.at("cpu"));
  });
}

void DirectSink::run(Operation& operation, Plan& plan) {
  DirectWrites(live_, plan, true).rehearse(staged_.checksums, operation.job());
  staged_.commits.push_back(std::make_unique<DirectWrites>(live_, plan, false));
}

}  // namespace pt2kit
