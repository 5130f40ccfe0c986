#include "pt2kit/apply_delta.h"

#include "lib/open/archive_access.h"
#include "lib/open/output_guards.h"
#include "lib/plan/delta_plan.h"
#include "lib/sink/in_place.h"

namespace pt2kit {
namespace {

/// With no output it is the same run with no sink.
ChangeReport rewrite_with_deltas(const Path& path, const DeltaPaths& deltas, const Path* output,
                                 const DeltaOptions& options, const Execution& execution) {
  Job job(execution);
  CrcAudit audit;
  ChangeReport report;
  const Archive archive = output != nullptr ? open_to_rewrite(path, *output, audit, job, report)
                                            : read_archive(open_to_read(path, &audit, job), {&audit});
  const std::vector<size_t> models = archive.select_models(options.model);
  std::optional<std::string> version = archive.notes.version;
  const ChangeSet changes = plan_deltas(archive, models, deltas, options, &audit, version, report);
  ArchiveDraft draft(archive, changes.edits_by_storage(archive), report);
  draft.notes.version = version;

  const auto file = output != nullptr ? std::make_unique<OutputFile>(*output) : nullptr;
  report.bytes_written = draft.write(file.get(), job);
  audit.finish(job);
  changes.conclude(archive, models, {options.saturate, !options.allow_nan}, report);
  job.check_cancelled();
  if (file) file->publish();
  return report;
}

}  // namespace

ChangeReport apply_delta(const Path& archive, const DeltaPaths& deltas, const Path& output, const DeltaOptions& options,
                         const Execution& execution) {
  spare_inputs(output, deltas, archive);
  spare_inputs(output, {options.names.map});
  return rewrite_with_deltas(archive, deltas, &output, options, execution);
}

ChangeReport check_delta(const Path& archive, const DeltaPaths& deltas, const DeltaOptions& options,
                         const Execution& execution) {
  return rewrite_with_deltas(archive, deltas, nullptr, options, execution);
}

ChangeReport apply_delta_in_place(const Path& path, const DeltaPaths& deltas, const DeltaOptions& options,
                                  const Execution& execution) {
  Job job(execution);
  ChangeReport report;
  const File file = open_to_update(path, job, report);
  // The archive is not audited: that would read whole entries, and its CRCs are adjusted rather than made afresh.
  const Archive archive = read_archive(open_container(file_bytes(file.duplicate()), nullptr));
  const std::vector<size_t> models = archive.select_models(options.model);
  CrcAudit audit;
  ArchiveNotes notes = archive.notes;
  const ChangeSet changes = plan_deltas(archive, models, deltas, options, &audit, notes.version, report);
  InPlaceUpdate update(file, archive, changes.edits_by_storage(archive), notes, job);
  audit.finish(job);
  changes.conclude(archive, models, {options.saturate, !options.allow_nan}, report);
  report.bytes_written = update.commit(job, report);
  return report;
}

}  // namespace pt2kit
