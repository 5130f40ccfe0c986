#include "lib/resident/direct_sink.h"

#include <algorithm>
#include <deque>
#include "formats/io/buffer.h"
#include "lib/open/loans.h"
#include "lib/plan/storage_plan.h"

namespace pt2kit {
namespace {

/// The tiles that some edits change.
class DirectWrites final : public Commit {
 public:
  /// With `is_counted` the edits add what they meet to the plan's changes, which must then outlive it.
  DirectWrites(const LiveWeights& live, const Plan& plan, bool is_counted) {
    for (auto& [index, edits] : plan.edits_by_storage()) {
      for (ViewEdit& edit : edits) edit.outcome = is_counted ? edit.outcome : &ignored_;
      const StoragePlan& content = contents_.emplace_back(live.target.storages[index].bytes, std::move(edits));
      for (const StoragePlan::Tile& tile : content.changed_tiles(256 << 10))
        tasks_.push_back({&content, tile, live.storages.at(index).memory.get() + tile.offset});
    }
  }

  void rehearse(const Job& job) const {
    job.for_each(tasks_.size(),
                 [&](size_t i) { tasks_[i].content->produce(tasks_[i].tile, Buffer(tasks_[i].tile.size).data()); });
  }

  void start(std::span<QueuedReads* const> /*reads*/) override {}

  void finish(const Job& job) override {
    job.for_each(tasks_.size(), [&](size_t index) {
      const Task& task = tasks_[index];
      const Buffer values(task.tile.size);
      task.content->produce(task.tile, values.data());
      has_written_ = true;
      std::memcpy(task.place, values.data(), values.size());
    });
  }

  void abandon() noexcept override {}
  bool has_written() const override { return has_written_; }

 private:
  struct Task {
    const StoragePlan* content;
    StoragePlan::Tile tile;
    std::byte* place;
  };

  Outcome ignored_;
  std::deque<StoragePlan> contents_;
  std::vector<Task> tasks_;
  std::atomic<bool> has_written_ = false;
};

}  // namespace

bool DirectSink::is_possible(const LiveWeights& live, const DeltaPaths& deltas) {
  const bool is_on_host = live.bytes_by_device.size() == 1 && live.bytes_by_device.contains("cpu");
  if (!is_on_host || live.options.shard.count != 0) return false;
  const void* block = live.storages.begin()->second.memory.get();
  return std::ranges::all_of(deltas, [&](const Path& path) {
    const auto loan = find_loan(path);
    return loan && loan->is_on_host && !loan->overlaps(block, live.bytes_by_device.at("cpu"));
  });
}

void DirectSink::run(Operation& operation, Plan& plan) {
  DirectWrites(live_, plan, true).rehearse(operation.job());
  staged_.commits.push_back(std::make_unique<DirectWrites>(live_, plan, false));
}

}  // namespace pt2kit
