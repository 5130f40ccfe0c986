#include "lib/sink/sink.h"

#include "lib/plan/judge.h"
#include "lib/sink/in_place.h"
#include "lib/sink/weight_files.h"

namespace pt2kit {
namespace {

class NewFileSink final : public Sink {
 public:
  NewFileSink(const Archive& archive, Path path) : archive_(archive), path_(std::move(path)) {}

  void run(Operation& operation, Plan& plan) override {
    ArchiveDraft draft(archive_.container, plan);
    lay_out_weight_files(archive_.container, plan, draft);
    plan.report.bytes_written += draft.write(operation.create(path_), operation.job());
  }

 private:
  const Archive& archive_;
  Path path_;
};

class NoFileSink final : public Sink {
 public:
  explicit NoFileSink(const Archive& archive) : archive_(archive) {}

  void run(Operation& operation, Plan& plan) override {
    ArchiveDraft(archive_.container, plan).run_edits(operation.job());
  }

 private:
  const Archive& archive_;
};

class InPlaceSink final : public Sink {
 public:
  InPlaceSink(const Archive& archive, const File& file) : archive_(archive), file_(file) {}

  void run(Operation& operation, Plan& plan) override {
    InPlaceUpdate& update = update_.emplace(file_, archive_, plan, operation.job());
    operation.defer([&] { plan.report.bytes_written = update.commit(operation); });
  }

 private:
  const Archive& archive_;
  const File& file_;
  std::optional<InPlaceUpdate> update_;
};

}  // namespace

std::unique_ptr<Sink> sink_for(const OpenTarget& target) {
  if (target.writable) return std::make_unique<InPlaceSink>(target.archive, *target.writable);
  if (target.destination.kind == Destination::Kind::no_file) return std::make_unique<NoFileSink>(target.archive);
  return std::make_unique<NewFileSink>(target.archive, target.destination.path);
}

ChangeReport carry_out(Operation& operation, Plan& plan, Sink& sink) {
  sink.run(operation, plan);
  operation.finish(plan.report.warnings, [&] { judge(plan); });
  return std::move(plan.report);
}

}  // namespace pt2kit
