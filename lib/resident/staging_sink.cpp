#include "lib/resident/staging_sink.h"

namespace pt2kit {
namespace {

uint64_t bytes_held_in(const LiveWeights& live, size_t storage, const MemorySpace& space) {
  if (const auto whole = live.storages.find(storage); whole != live.storages.end())
    return whole->second.space.get() == &space ? whole->second.size : 0;
  const auto sliced = live.sliced.find(storage);
  if (sliced == live.sliced.end()) return 0;
  uint64_t bytes = 0;
  for (const LiveSlice& slice : sliced->second.slices)
    bytes += slice.space.get() == &space ? bytes_of(slice.box.count(), slice.view.dtype) : 0;
  return bytes;
}

/// The size of the new values, and of the positions of the values that are listed one by one. A refusal gives this
/// size.
uint64_t staging_estimate(const LiveWeights& live, const Plan& plan, const MemorySpace& space) {
  std::map<size_t, uint64_t> by_storage;
  for (const Change& change : plan.changes) {
    const uint64_t position_bytes = change.form == Form::packed || change.form == Form::elements ? sizeof(uint32_t) : 0;
    for (const StorageView& view : live.target.at(change.id).views)
      by_storage[view.storage] += change.elements * (size_of(view.dtype) + position_bytes);
  }
  uint64_t total = 0;
  for (const auto& [index, bytes] : by_storage) total += std::min(bytes, bytes_held_in(live, index, space));
  return total;
}

/// The ranges of a part that a slice holds some of. A chunk that a run of rows holds only in part gets a range of its
/// own, so that the chunks between can be checked.
std::vector<Range> ranges_for_slice(const Box& box, Range part) {
  const Range span = box.span();
  const Range held = intersect(part, span);
  if (box.indices_in(held).count == 0) return {};
  if (!box.is_contiguous()) return {held};
  const int64_t first = std::clamp(round_up(span.first, kChunkElements), held.first, held.end());
  const int64_t end = std::clamp(span.end() / kChunkElements * kChunkElements, first, held.end());
  std::vector<Range> ranges{{held.first, first - held.first}, {first, end - first}, {end, held.end() - end}};
  std::erase_if(ranges, [](Range range) { return range.count == 0; });
  return ranges;
}

}  // namespace

struct StagingSink::Task {
  const StoragePlan* content;
  StoragePlan::Part part;
  MemorySpace* space;
  DeviceView view;
  const Box* box;
  ChecksumUpdate* checksum;
};

void StagingSink::run(Operation& operation, Plan& plan) {
  for (const auto& [device, space] : live_.spaces)
    staged_.tiles.try_emplace(space.get(), *space, staging_estimate(live_, plan, *space));
  std::deque<StoragePlan> contents;
  std::vector<Task> tasks;
  for (auto& [index, edits] : plan.edits_by_storage()) {
    if (!expected_.contains(index)) continue;
    if (live_.sliced.contains(index)) edits = with_chunk_hashes(index, std::move(edits));
    add_tasks(index, contents.emplace_back(live_.target.storages[index].bytes, std::move(edits)), tasks);
  }
  PendingWrites pending(live_.spaces);
  operation.job().for_each(tasks.size(), [&](size_t index) {
    const Task& task = tasks[index];
    StagedTile staged(staged_.tiles.at(task.space), task.view, task.box, task.part.range, *task.checksum);
    task.content->produce(task.part, staged);
    staged.finish();
  });
  plan_commits();
  pending.finish();
}

// Every edit of a pass finds the hashes that the pass began with.
std::vector<ViewEdit> StagingSink::with_chunk_hashes(size_t storage, std::vector<ViewEdit> edits) {
  ChunkHashes& after = staged_.chunk_hashes[storage] = expected_.at(storage).chunk_hashes;
  std::ranges::stable_sort(edits, {}, &ViewEdit::pass);
  ChunkHashes before;
  for (size_t i = 0; i < edits.size(); ++i) {
    if (i == 0 || edits[i].pass != edits[i - 1].pass) before = after;
    if (auto checking = edits[i].edit->follow_hashes(before, after)) edits[i].edit = std::move(checking);
  }
  return edits;
}

void StagingSink::add_tasks(size_t storage, const StoragePlan& content, std::vector<Task>& tasks) {
  ChecksumUpdate& checksum = staged_.checksums[storage];
  checksum.is_new = content.overwrites_all();
  const auto whole = live_.storages.find(storage);
  for (const StoragePlan::Part& part : content.changed_parts(Stream::kLargestTile)) {
    if (whole != live_.storages.end()) {
      tasks.push_back({&content, part, whole->second.space.get(),
                       whole->second.view(part.view->dtype, part.view->layout), nullptr, &checksum});
      continue;
    }
    for (const LiveSlice& slice : live_.sliced.at(storage).slices) {
      for (const Range range : ranges_for_slice(slice.box, part.range))
        tasks.push_back({&content, {part.view, range}, slice.space.get(), slice.view, &slice.box, &checksum});
    }
  }
}

void StagingSink::plan_commits() {
  for (const bool is_host : {false, true}) {
    for (const auto& [device, space] : live_.spaces) {
      if (is_host == space->is_host()) staged_.commits.push_back(staged_.tiles.at(space.get()).plan_commit());
    }
  }
}

void StagingSink::conclude(ChangeReport report) {
  const bool is_replay = report.changes.empty();
  if (is_replay) staged_.drop_writes();
  for (const auto& [space, tiles] : staged_.tiles) {
    report.bytes_written += tiles.bytes_to_write();
    if (tiles.spilled_bytes() == 0) continue;
    report.warnings.push_back(fmt::format(
        "{} has no room for {} bytes of the delta, so they wait in pinned host memory and the commit takes longer",
        space->description(), tiles.spilled_bytes()));
  }
  staged_.report = std::move(report);
}

}  // namespace pt2kit
