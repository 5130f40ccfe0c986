#include "lib/resident/resident_state.h"

#include "gpu/queued_reads.h"
#include "lib/channel/follower.h"
#include "lib/delta/delta_plan.h"
#include "lib/open/open_target.h"
#include "lib/resident/direct_sink.h"
#include "lib/resident/live_squares.h"
#include "lib/resident/live_undo.h"
#include "lib/resident/staging_sink.h"
#include "lib/resident/verify_memory.h"

namespace pt2kit {

namespace {

/// Opens a source and calls `load(operation, target)`.
template <typename Load>
LiveWeights load_from(const Path& path, const LoadOptions& options, const Execution& execution, const Load& load) {
  Operation operation(execution, on_damage_for(options));
  operation.follow(options, options.names.exclude);
  Location& location = locate(operation, path);
  LiveWeights live = load(operation, open_target(operation, location, {}, options.names.key).weights());
  // Later messages must not name the version that the weights began with.
  if (location.named.channel) live.target.name = "the model from " + location.named.channel->name();
  return live;
}

}  // namespace

ResidentState::ResidentState(LiveWeights loaded, unsigned threads)
    : weights(std::move(loaded)),
      job_({.threads = threads}),
      expected_(weights.as_loaded),
      provenance_(weights.target.provenance) {}

ResidentState::ResidentState(const Path& path, const LoadOptions& options, const Execution& execution,
                             const SpaceOpener& open)
    : ResidentState(load_from(path, options, execution,
                              [&](Operation& operation, const Target& target) {
                                return load_weights(operation, target, options, open);
                              }),
                    execution.threads) {}

ResidentState::ResidentState(const Path& path, const std::vector<Slice>& slices, const LoadOptions& options,
                             const Execution& execution, const SpaceOpener& open)
    : ResidentState(load_from(path, options, execution,
                              [&](Operation& operation, const Target& target) {
                                return attach_weights(operation, target, slices, options, open);
                              }),
                    execution.threads) {}

Plan ResidentState::begin_plan(const DeltaOptions& options) const {
  Plan plan(weights.target, options.model.empty() ? weights.models : weights.target.select_models(options.model));
  plan.provenance = provenance();
  plan.provenance.channel_entry.clear();
  plan.sum_old_squares = [this](std::span<OldSquares> questions) { sum_live_squares(weights, questions); };
  std::erase_if(plan.bystanders, [&](size_t model) { return std::ranges::count(weights.models, model) == 0; });
  if (!std::ranges::includes(weights.models, plan.models)) fail_not_found("the model {} was not loaded", options.model);
  return plan;
}

std::unique_ptr<StagedDelta> ResidentState::prepare(const DeltaPaths& deltas, const DeltaOptions& options) {
  const std::lock_guard lock(updating_);
  Plan plan = begin_plan(options);
  Operation operation({.threads = job_.threads()},
                      weights.options.shard.count != 0 ? OnDamage::ignore : OnDamage::fail);
  operation.follow(options, options.names.exclude);
  plan_deltas(operation, plan, deltas, options);
  // Requantizing reads the present codes, which a direct commit would be writing.
  const bool quantizes =
      std::ranges::any_of(plan.changes, [](const Change& change) { return change.quantization != nullptr; });
  return stage(operation, plan, options,
               options.no_staging && !quantizes && DirectSink::is_possible(operation, weights, deltas));
}

std::unique_ptr<StagedDelta> ResidentState::prepare_pull(const Path& channel, const std::string& at,
                                                         const DeltaOptions& options) {
  std::unique_lock lock(provenance_mutex_);
  ChannelWatch watch = watch_;
  lock.unlock();
  Operation operation({.threads = job_.threads()}, OnDamage::ignore);
  std::unique_ptr<StagedDelta> staged;
  const std::optional<Delay> delay = watch.reach(
      operation, channel, at, [&] { return provenance().channel_entry; },
      [&](const Goal& goal) { staged = prepare_pull(goal, options); });
  if (!staged) {
    const std::lock_guard updating(updating_);
    staged = idle_pull(watch.last_channel(operation.transfers())->number_in(provenance().channel_entry).value_or(0));
  }
  if (delay) staged->report.warnings.push_back(delay_warning(*delay, staged->provenance.version.value_or("")));
  lock.lock();
  watch_ = std::move(watch);
  return staged;
}

std::unique_ptr<StagedDelta> ResidentState::idle_pull(uint64_t entry) const {
  return std::make_unique<StagedDelta>(StagedDelta{
      .owner = identity_, .generation = generation_, .provenance = provenance(), .is_idle = true, .entry = entry});
}

std::unique_ptr<StagedDelta> ResidentState::prepare_pull(const Goal& goal, const DeltaOptions& options) {
  if (!options.version.empty() || options.reverse)
    fail_usage("a pull takes the channel's version as it is, so new-version and reverse do not apply");
  const std::lock_guard lock(updating_);
  // A channel's hashes do what the CRCs would.
  Operation operation({.threads = job_.threads()}, OnDamage::ignore);
  ValueRules rules = options;
  rules.allow_nan |= weights.options.allow_nan;  // A model that was loaded with such values goes on taking them.
  operation.follow(rules, options.names.exclude);
  const Provenance present = provenance();
  if (present.channel_entry == goal.channel->entry_id_of(goal.entry)) return idle_pull(goal.entry.number);
  goal.channel->check_not_behind(present.channel_entry);
  Follower follower(operation, goal.channel, goal.entry, present.channel_entry, options);
  const auto staged_by = [&](const char* way, Plan& plan) {
    std::unique_ptr<StagedDelta> staged = stage(operation, plan, options, false);
    staged->entry = goal.entry.number;
    staged->way = way;
    staged->bytes_read = follower.bytes_to_read();
    return staged;
  };
  try {
    Plan plan = begin_plan(options);
    follower.check_is_same_model(plan);
    if (follower.plan_by_deltas(plan)) return staged_by("deltas", plan);
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::wrong_base || !options.save_undo.empty()) throw;
    operation.warn(
        fmt::format("all the weights are fetched, since these are not those of {} bit for bit: they have other dtypes, "
                    "or were written to",
                    goal.channel->name()));
  }
  Plan plan = begin_plan(options);
  follower.plan_whole(plan);
  return staged_by("snapshot", plan);
}

std::unique_ptr<StagedDelta> ResidentState::stage(Operation& operation, Plan& plan, const DeltaOptions& options,
                                                  bool is_direct) {
  operation.limit_readers(weights.readers);
  if (!options.save_undo.empty()) write_live_undo(operation, plan, weights, provenance(), options.save_undo);
  auto staged = std::make_unique<StagedDelta>(
      StagedDelta{.owner = identity_, .generation = generation_, .provenance = plan.provenance});
  if (is_direct) {
    DirectSink sink(weights, *staged);
    staged->report = carry_out(operation, plan, sink);
  } else {
    StagingSink sink(weights, expected_, *staged);
    sink.conclude(carry_out(operation, plan, sink));
  }
  return staged;
}

void ResidentState::repair_in_child() {
  gate.forget_other_threads();
  updating_.forget_other_threads();
  std::construct_at(&provenance_mutex_);
  if (is_writing_) broken_ = true;
  has_lost_gpus_ = std::ranges::any_of(weights.spaces, [](const auto& entry) { return !entry.second->is_host(); });
}

void ResidentState::check_usable() const {
  if (has_lost_gpus_)
    fail_device("{} is on a GPU, which a forked process cannot use; load it after the fork", weights.target.name);
  if (broken_ && is_writing_)
    fail_broken("this process was forked during a commit, so the weights of {} are a mix of old and new; load it again",
                weights.target.name);
  if (broken_)
    fail_broken("a commit failed halfway, so the weights of {} are a mix of old and new; load it again",
                weights.target.name);
}

void ResidentState::commit(StagedDelta& delta) {
  const std::lock_guard lock(updating_);
  check_usable();
  if (delta.owner.lock() != identity_) fail_usage("the delta was prepared for another model");
  if (delta.generation != generation_)
    fail_conflict(
        "the weights have changed since this delta was prepared, or it is committed already; prepare it again");
  if (!delta.is_idle) write(delta);
}

void ResidentState::record_values(StagedDelta& delta) noexcept {
  for (const auto& [storage, update] : delta.checksums) {
    uint64_t& checksum = expected_.find(storage)->second.memory_checksum;
    checksum = (update.is_new ? 0 : checksum) + update.sum;
  }
  for (auto& [storage, hashes] : delta.chunk_hashes) expected_.find(storage)->second.chunk_hashes.swap(hashes);
}

void ResidentState::write(StagedDelta& delta) {
  std::vector<QueuedReads*> reads;
  for (const auto& [device, space] : weights.spaces) {
    if (space->queued_reads() != nullptr) reads.push_back(space->queued_reads());
  }
  Provenance next_provenance = delta.provenance;
  const std::lock_guard exclusive(gate);
  is_writing_ = true;
  try {
    for (const auto& commit : delta.commits) commit->start(reads);
    for (const auto& commit : delta.commits) commit->finish(job_);
  } catch (const std::exception& error) {
    for (const auto& commit : delta.commits) commit->abandon();
    broken_ = std::ranges::any_of(delta.commits, &Commit::has_written);
    is_writing_ = false;
    if (!broken_)
      Failure{current_error().kind()}("the commit failed before it wrote, so the weights are as they were: {}",
                                      error.what());
    fail_broken("the commit failed halfway, so the weights of {} are a mix of old and new; load it again: {}",
                weights.target.name, error.what());
  }
  record_values(delta);
  const std::lock_guard provenance_lock(provenance_mutex_);
  provenance_ = std::move(next_provenance);
  ++generation_;
  is_writing_ = false;
}

void ResidentState::release_staging() {
  if (has_lost_gpus_) check_usable();
  for (const auto& [device, space] : weights.spaces) space->free_idle_staging();
}

std::shared_ptr<void> ResidentState::watch(void* stream, int gpu) const {
  std::vector<QueuedReads*> found;
  for (const auto& [device, space] : weights.spaces) {
    const bool is_named = gpu < 0 || device == Device{"cuda", gpu}.text();
    if (is_named && space->queued_reads() != nullptr) found.push_back(space->queued_reads());
  }
  if (found.empty())
    fail_usage("{} is not loaded on {}", weights.target.name, gpu < 0 ? "a GPU" : Device{"cuda", gpu}.text());
  if (found.size() > 1)
    fail_usage("{} is loaded on several GPUs, so name the one that the stream belongs to", weights.target.name);
  return found[0]->watch(stream);
}

Provenance ResidentState::provenance() const {
  check_usable();
  const std::lock_guard lock(provenance_mutex_);
  return provenance_;
}

std::vector<std::optional<TensorStats>> ResidentState::stats() {
  const std::lock_guard lock(updating_);
  check_usable();
  if (!statistics_) statistics_.emplace(weights);
  return statistics_->take(job_);
}

// Weights that were written to are no version of a channel any more, so the next pull replaces them whole.
VerifyReport ResidentState::verify() {
  const std::lock_guard lock(updating_);
  check_usable();
  VerifyReport report = verify_memory(weights, expected_, Job({.threads = job_.threads()}, thread_interrupt()));
  if (report.passed()) return report;
  ++generation_;
  for (auto& [storage, expected] : expected_) expected.chunk_hashes.clear();
  const std::lock_guard provenance_lock(provenance_mutex_);
  provenance_.channel_entry.clear();
  provenance_.is_modified = provenance_.version.has_value();
  return report;
}

}  // namespace pt2kit
