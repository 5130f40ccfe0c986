#include "lib/resident/resident_state.h"

#include "gpu/queued_reads.h"
#include "lib/describe/statistics.h"

namespace pt2kit {

std::vector<StoragePlan::Tile> ResidentStorage::tiles_of(const StoragePlan& plan, uint64_t tile_bytes) const {
  std::vector<StoragePlan::Tile> tiles;
  for (const StoragePlan::Tile& tile : plan.tiles(tile_bytes)) {
    const Range part = intersect({static_cast<int64_t>(tile.offset), static_cast<int64_t>(tile.size)}, held_bytes);
    if (part.count > 0)
      tiles.push_back({static_cast<uint64_t>(part.first), static_cast<uint64_t>(part.count), tile.view});
  }
  return tiles;
}

DeviceView ResidentStorage::view(DType dtype, const Layout& layout) const {
  const uint64_t start = bytes_of(layout.offset, dtype);
  if (!held) return {memory.get() + start, 0, dtype, {layout.shape, layout.strides}};
  return {
      memory.get(), static_cast<int64_t>((begin_byte - start) / size_of(dtype)), dtype, {layout.shape, layout.strides}};
}

PendingWrites::~PendingWrites() {
  for (const auto& [device, space] : spaces_) {
    if (!finished_) space->abandon();
  }
}

void PendingWrites::finish() {
  for (const auto& [device, space] : spaces_) space->finish();
  finished_ = true;
}

void ResidentState::check_usable() const {
  if (broken_)
    fail_broken("a commit failed halfway, so the weights of {} are a mix of old and new; load it again",
                archive.name());
}

void ResidentState::commit(StagedDelta& delta) {
  const std::lock_guard lock(updating_);
  check_usable();
  if (delta.owner.lock() != identity_) fail_usage("the delta was prepared for another model");
  if (delta.generation != generation_)
    fail_conflict(
        "the weights have changed since this delta was prepared, or it is committed already; prepare it again");
  write(delta);
  ++generation_;
}

void ResidentState::write(const StagedDelta& delta) {
  std::vector<QueuedReads*> reads;
  for (const auto& [device, space] : spaces) {
    if (space->queued_reads() != nullptr) reads.push_back(space->queued_reads());
  }
  std::optional<std::string> next_version = delta.version;
  const std::lock_guard exclusive(gate);
  try {
    for (const auto& commit : delta.commits) commit->start(reads);
    for (const auto& commit : delta.commits) commit->finish(job_);
  } catch (const std::exception& error) {
    for (const auto& commit : delta.commits) commit->abandon();
    broken_ = std::ranges::any_of(delta.commits, &Commit::has_written);
    if (!broken_)
      Failure{current_error().kind()}("the commit failed before it wrote, so the weights are as they were: {}",
                                      error.what());
    fail_broken("the commit failed halfway, so the weights of {} are a mix of old and new; load it again: {}",
                archive.name(), error.what());
  }
  const std::lock_guard version_lock(version_mutex_);
  archive.notes.version = std::move(next_version);
}

void ResidentState::release_staging() {
  for (const auto& [device, space] : spaces) space->free_idle_staging();
}

std::shared_ptr<void> ResidentState::watch(void* stream, int gpu) const {
  std::vector<QueuedReads*> found;
  for (const auto& [device, space] : spaces) {
    const bool is_named = gpu < 0 || device == Device{"cuda", gpu}.text();
    if (is_named && space->queued_reads() != nullptr) found.push_back(space->queued_reads());
  }
  if (found.empty())
    fail_usage("{} is not loaded on {}", archive.name(), gpu < 0 ? "a GPU" : Device{"cuda", gpu}.text());
  if (found.size() > 1)
    fail_usage("{} is loaded on several GPUs, so name the one that the stream belongs to", archive.name());
  return found[0]->watch(stream);
}

std::optional<std::string> ResidentState::version() const {
  check_usable();
  const std::lock_guard lock(version_mutex_);
  return archive.notes.version;
}

void ResidentState::plan_surveys() {
  std::map<MemorySpace*, Survey> surveys;
  for (size_t i = 0; i < tensors.size(); ++i) {
    const Layout layout{tensors[i].shape, tensors[i].strides};
    if (layout.count() == 0) continue;
    // The order of elements does not matter here, so each tensor is read in the order of its bytes.
    const DeviceView view{.base = static_cast<std::byte*>(tensors[i].data.get()),
                          .dtype = weight_at(archive, targets[i]).meta.dtype,
                          .layout = layout.permuted(layout.storage_order())};
    Survey& survey = surveys[spaces.at(tensors[i].device).get()];
    survey.tensors.push_back(i);
    survey.views.push_back(view.as_real());
  }
  surveys_ = std::move(surveys);
}

std::vector<std::optional<TensorStats>> ResidentState::stats() {
  const std::lock_guard lock(updating_);
  check_usable();
  std::vector<std::optional<TensorStats>> results(tensors.size());
  if (surveys_.empty()) plan_surveys();
  for (const auto& entry : surveys_) {
    const Survey& survey = entry.second;
    entry.first->summarize(survey.views, job_, [&](size_t view, const Summary& summary) {
      results[survey.tensors[view]] = stats_of(summary, survey.views[view].dtype);
    });
  }
  return results;
}

}  // namespace pt2kit
