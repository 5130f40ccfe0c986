#include "lib/sink/sink.h"

#include "lib/checks/change_limit.h"
#include "lib/checks/judge.h"
#include "lib/sink/checkpoint_copy.h"
#include "lib/sink/checkpoint_update.h"
#include "lib/sink/in_place.h"
#include "lib/sink/weight_files.h"

namespace pt2kit {
namespace {

class NewFileSink final : public Sink {
 public:
  NewFileSink(const Archive& archive, Path path) : archive_(archive), path_(std::move(path)) {}

  void run(Operation& operation, Plan& plan) override {
    PendingArchive pending(archive_.container, plan);
    lay_out_weight_files(archive_.container, plan, pending);
    plan.report.bytes_written += pending.write(operation.create(path_), operation.job());
  }

 private:
  const Archive& archive_;
  Path path_;
};

class NoFileSink final : public Sink {
 public:
  explicit NoFileSink(const Archive& archive) : archive_(archive) {}

  void run(Operation& operation, Plan& plan) override {
    PendingArchive(archive_.container, plan).run_edits(operation.job());
  }

 private:
  const Archive& archive_;
};

template <typename Update, typename Content>
class InPlaceSink final : public Sink {
 public:
  InPlaceSink(const Content& content, const File& file) : content_(content), file_(file) {}

  void run(Operation& operation, Plan& plan) override {
    Update& update = update_.emplace(file_, content_, plan, operation.job());
    operation.defer([&] { plan.report.bytes_written = update.commit(operation); });
  }

 private:
  const Content& content_;
  const File& file_;
  std::optional<Update> update_;
};

class CheckpointSink final : public Sink {
 public:
  CheckpointSink(const Checkpoint& checkpoint, const OpenTarget& target) : checkpoint_(checkpoint), target_(target) {}

  void run(Operation& operation, Plan& plan) override {
    if (target_.writable) return in_place_.emplace(checkpoint_, *target_.writable).run(operation, plan);
    if (target_.destination.kind == Destination::Kind::new_file) {
      plan.report.bytes_written = write_changed_checkpoint(operation, checkpoint_, plan, target_.destination.path);
      return;
    }
    rehearse(plan, operation.job());
  }

 private:
  const Checkpoint& checkpoint_;
  const OpenTarget& target_;
  std::optional<InPlaceSink<CheckpointUpdate, Checkpoint>> in_place_;
};

}  // namespace

void rehearse(const Plan& plan, Job& job) {
  std::vector<PartRun> runs(1);
  for (auto& [storage, edits] : plan.edits_by_storage())
    runs[0].parts.push_back(part_of(plan.result().storages[storage].bytes, std::move(edits)));
  rehearse_runs(runs, job);
}

std::unique_ptr<Sink> sink_for(const OpenTarget& target) {
  if (const auto* checkpoint = std::get_if<Checkpoint>(&target.content))
    return std::make_unique<CheckpointSink>(*checkpoint, target);
  if (target.writable) return std::make_unique<InPlaceSink<InPlaceUpdate, Archive>>(target.archive(), *target.writable);
  if (target.destination.kind == Destination::Kind::no_file) return std::make_unique<NoFileSink>(target.archive());
  return std::make_unique<NewFileSink>(target.archive(), target.destination.path);
}

ChangeReport carry_out(Operation& operation, Plan& plan, Sink& sink) {
  const ChangeLimit limit(plan);
  sink.run(operation, plan);
  operation.finish(plan.report.warnings, [&] {
    judge(plan, operation.rules());
    sink.judge(operation, plan);
    limit.judge(operation.job());
  });
  return std::move(plan.report);
}

}  // namespace pt2kit
