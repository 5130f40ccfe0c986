#include "lib/resident/staging_sink.h"

namespace pt2kit {
namespace {

/// The new values, and the positions of those that are listed one by one. A refusal gives this size.
uint64_t staging_estimate(const LiveWeights& live, const Plan& plan, const MemorySpace& space) {
  std::map<const ResidentStorage*, uint64_t> by_storage;
  for (const Change& change : plan.changes) {
    const uint64_t position_bytes = change.form == Form::packed || change.form == Form::elements ? sizeof(uint32_t) : 0;
    for (const Home& home : live.target.at(change.id).homes)
      by_storage[&live.storages.at(home.storage)] += change.elements * (size_of(home.dtype) + position_bytes);
  }
  uint64_t total = 0;
  for (const auto& [storage, bytes] : by_storage)
    total += storage->space.get() == &space ? std::min(bytes, storage->size) : 0;
  return total;
}

}  // namespace

void StagingSink::run(Operation& operation, Plan& plan) {
  struct Task {
    const ResidentStorage* storage;
    const StoragePlan* content;
    StoragePlan::Part part;
  };
  for (const auto& [device, space] : live_.spaces)
    staged_.drafts.try_emplace(space.get(), *space, staging_estimate(live_, plan, *space));
  std::deque<StoragePlan> contents;
  std::vector<Task> tasks;
  for (auto& [index, edits] : plan.edits_by_storage()) {
    const ResidentStorage& storage = live_.storages.at(index);
    const StoragePlan& content = contents.emplace_back(live_.target.storages[index].bytes, std::move(edits));
    for (StoragePlan::Part part : content.changed_parts(Lane::kLargestTile)) {
      part.range = intersect(part.range, storage.held.value_or(part.range));
      if (part.range.count > 0) tasks.push_back({&storage, &content, part});
    }
  }
  PendingWrites pending(live_.spaces);
  operation.job().for_each(tasks.size(), [&](size_t index) {
    const auto& [storage, content, part] = tasks[index];
    Draft draft(staged_.drafts.at(storage->space.get()), storage->view(part.view->dtype, part.view->layout),
                part.range);
    content->produce(part, draft);
    draft.finish();
  });
  for (const bool is_host : {false, true}) {
    for (const auto& [device, space] : live_.spaces) {
      if (is_host == (space->queued_reads() == nullptr))
        staged_.commits.push_back(staged_.drafts.at(space.get()).plan_commit());
    }
  }
  pending.finish();
}

void StagingSink::conclude(ChangeReport report) {
  const bool is_replay = report.changes.empty();
  if (is_replay) staged_.drop_writes();
  for (const auto& [space, drafts] : staged_.drafts) {
    report.bytes_written += drafts.bytes_to_write();
    if (drafts.spilled_bytes() == 0) continue;
    report.warnings.push_back(fmt::format(
        "{} has no room for {} bytes of the delta, so they wait in pinned host memory and the commit takes longer",
        space->description(), drafts.spilled_bytes()));
  }
  staged_.report = std::move(report);
}

}  // namespace pt2kit
