#include <deque>

#include "lib/plan/delta_plan.h"
#include "lib/resident/resident_state.h"

namespace pt2kit {
namespace {

/// The new values, and the positions of those that are listed one by one. A refusal gives this size.
uint64_t staging_estimate(const ResidentState& model, const ChangeSet& changes, const MemorySpace& space) {
  std::map<const ResidentStorage*, uint64_t> by_storage;
  for (const Change& change : changes.changes()) {
    const TensorChange& what = change.description;
    const uint64_t position_bytes = what.form == "packed" || what.form == "elements" ? sizeof(uint32_t) : 0;
    for (const Home& home : weight_at(model.archive, change.target).homes)
      by_storage[&model.storages.at(home.storage)] += what.elements * (size_of(home.dtype) + position_bytes);
  }
  uint64_t total = 0;
  for (const auto& [storage, bytes] : by_storage)
    total += storage->space.get() == &space ? std::min(bytes, storage->size) : 0;
  return total;
}

}  // namespace

std::unique_ptr<StagedDelta> ResidentState::prepare(const DeltaPaths& deltas, const DeltaOptions& options) {
  const std::lock_guard lock(updating_);
  auto staged = std::make_unique<StagedDelta>();
  staged->owner = identity_;
  staged->generation = generation_;
  staged->version = version();
  const std::vector<size_t> chosen = options.model.empty() ? models : archive.select_models(options.model);
  if (!std::ranges::includes(models, chosen)) fail_not_found("the model {} was not loaded", options.model);
  const bool is_sharded = std::ranges::any_of(tensors, &ResidentTensor::sharded);
  CrcAudit audit;
  ChangeReport& delta_report = staged->report;
  const ChangeSet changes =
      plan_deltas(archive, chosen, deltas, options, is_sharded ? nullptr : &audit, staged->version, delta_report);
  stage(changes, *staged);
  audit.finish(job_);
  changes.conclude(archive, chosen, {options.saturate, !options.allow_nan}, delta_report);
  if (delta_report.changes.empty()) staged->drop_writes();  // A replay.
  for (const auto& [space, drafts] : staged->drafts) {
    delta_report.bytes_written += drafts.bytes_to_write();
    if (drafts.spilled_bytes() == 0) continue;
    delta_report.warnings.push_back(fmt::format(
        "{} has no room for {} bytes of the delta, so they wait in pinned host memory and the commit takes longer",
        space->description(), drafts.spilled_bytes()));
  }
  return staged;
}

void ResidentState::stage(const ChangeSet& changes, StagedDelta& staged) {
  struct Task {
    const ResidentStorage* storage;
    const StoragePlan* plan;
    StoragePlan::Part part;
  };
  for (const auto& [device, space] : spaces)
    staged.drafts.try_emplace(space.get(), *space, staging_estimate(*this, changes, *space));
  std::deque<StoragePlan> plans;
  std::vector<Task> tasks;
  for (auto& [index, edits] : changes.edits_by_storage(archive)) {
    const ResidentStorage& storage = storages.at(index);
    const StoragePlan& plan = plans.emplace_back(archive.storages[index].bytes, std::move(edits));
    for (StoragePlan::Part part : plan.changed_parts(Lane::kLargestTile)) {
      part.range = intersect(part.range, storage.held.value_or(part.range));
      if (part.range.count > 0) tasks.push_back({&storage, &plan, part});
    }
  }

  PendingWrites pending(spaces);
  job_.for_each(tasks.size(), [&](size_t index) {
    const auto& [storage, plan, part] = tasks[index];
    Draft draft(staged.drafts.at(storage->space.get()), storage->view(part.view->dtype, part.view->layout), part.range);
    plan->produce(part, draft);
    draft.finish();
  });
  for (const bool is_host : {false, true}) {
    for (const auto& [device, space] : spaces) {
      if (is_host == (space->queued_reads() == nullptr))
        staged.commits.push_back(staged.drafts.at(space.get()).plan_commit());
    }
  }
  pending.finish();
}

}  // namespace pt2kit
