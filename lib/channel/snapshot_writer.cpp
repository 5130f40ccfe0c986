#include "lib/channel/snapshot_writer.h"

#include "formats/support/text.h"
#include "lib/open/location.h"
#include "lib/open/model_files.h"
#include "lib/open/other_files.h"
#include "lib/sink/checkpoint_copy.h"
#include "lib/sink/pending_archive.h"

namespace pt2kit {
namespace {

Bytes ready_bytes_of(const PartRun& run) {
  if (run.parts.size() != 1) return nullptr;
  const std::shared_ptr<const StoragePlan>& plan = run.parts[0].plan;
  const bool is_verbatim =
      std::ranges::all_of(plan->tiles(uint64_t{1} << 30), [&](const auto& tile) { return plan->is_verbatim(tile); });
  return is_verbatim && plan->base().extent() ? Bytes(plan, &plan->base()) : nullptr;
}

SnapshotFile file_of(std::string name, PartRun run, Job& job) {
  Bytes ready = ready_bytes_of(run);
  return {std::move(name),
          [run = std::move(run), &job](const OutputFile& file) {
            std::vector<PartRun> runs{run};
            runs[0].crc = 0;  // A run whose CRC is known is copied by the kernel.
            file.reserve(run.size());
            write_runs(runs, file, Checksums::none, job);
          },
          std::move(ready)};
}

/// Writes some files, adds them to `snapshot`, and writes its manifest.
WrittenSnapshot write_manifest(const std::string& manifest, Snapshot snapshot, const std::vector<SnapshotFile>& files,
                               Batch& batch, Job& job) {
  for (const SnapshotFile& file : files) {
    if (!is_utf8(file.name) || (!file.name.empty() && !is_snapshot_name(file.name)))
      refuse("a channel cannot hold a file named {}", printable(file.name));
  }
  for (const SnapshotFile& file : files)
    snapshot.files.push_back(write_member(fmt::format("{}.{}", manifest, snapshot.files.size()), file, batch, job));
  StoredObject object = batch.store(manifest, memory_bytes(manifest, snapshot.manifest_text()));
  for (const Snapshot::Member& part : snapshot.parts()) object.part_bytes += part.size;
  batch.wait_for_objects();  // The uploads must have read the source before it is checked for changes.
  return {std::move(object), snapshot.bytes()};
}

}  // namespace

Snapshot::Member write_member(const std::string& object, const SnapshotFile& file, Batch& batch, Job& job) {
  const bool is_uploaded = batch.uploads_in_background();
  const std::unique_ptr<OutputFile> output = is_uploaded && file.ready ? nullptr : batch.begin(object);
  if (output) file.write(*output);
  const Bytes content = output ? file_bytes(output->file().duplicate()) : file.ready;
  const std::unique_ptr<OutputFile> pages =
      content->size() >= kSmallestPagedFile ? batch.begin(object + ".pages") : nullptr;
  // The hashing takes place while the network or the disk is busy with the file.
  if (is_uploaded) batch.upload(object, content);
  Snapshot::Member member = Snapshot::Member::of(file.name, *content, job, pages.get());
  member.object = object;
  member.assembly = file.assembly;
  if (!is_uploaded) batch.finish(object, *output);
  if (pages) batch.finish(object + ".pages", *pages);
  return member;
}

SnapshotFile copied_file(std::string name, const Bytes& content, Job& job) {
  return file_of(std::move(name), {{part_of(content)}}, job);
}

std::vector<SnapshotFile> weight_files_of(Operation& operation, const OpenTarget& target, Plan& plan,
                                          const std::string& version) {
  plan.provenance = {.version = version, .stand_in_inputs = plan.provenance.stand_in_inputs};
  const auto* checkpoint = std::get_if<Checkpoint>(&target.content);
  if (checkpoint == nullptr)
    return {{"", [&plan, &target, &operation](const OutputFile& file) {
               PendingArchive(target.archive().container, plan).write(file, operation.job());
             }}};
  std::vector<SnapshotFile> files;
  for (PartRun& run : shard_runs(*checkpoint, plan))
    files.push_back(file_of(checkpoint->is_folder ? checkpoint->shards[files.size()].name : "model.safetensors",
                            std::move(run), operation.job()));
  return files;
}

WrittenSnapshot write_snapshot(Batch& batch, const std::vector<SnapshotFile>& files, Job& job) {
  return write_manifest(batch.object_name("snapshot"), {}, files, batch, job);
}

void add_other_files(Operation& operation, const OpenTarget& target, const Plan& plan,
                     std::vector<SnapshotFile>& files) {
  if (const auto* checkpoint = std::get_if<Checkpoint>(&target.content)) {
    // A channel that pt2kit 0.1 began may hold the Trainer's settings, and they are not published again.
    const auto is_left_out = [&](const Path& name) {
      return name == kTrainerSettingsName || plan.files.contains(name.string());
    };
    for (const Path& name : list_other_files(operation.inputs(), *checkpoint, is_left_out).files) {
      const Bytes content = operation.inputs().open(parent_folder(checkpoint->lead) / name);
      files.push_back(copied_file(name.string(), content, operation.job()));
    }
  }
  for (const auto& [name, file] : plan.files) {
    if (file.after) files.push_back(copied_file(name, file.after, operation.job()));
  }
}

WrittenSnapshot write_snapshot(Operation& operation, const OpenTarget& target, Plan& plan, const std::string& version,
                               Batch& batch) {
  std::vector<SnapshotFile> files = weight_files_of(operation, target, plan, version);
  add_other_files(operation, target, plan, files);
  return write_snapshot(batch, files, operation.job());
}

WrittenSnapshot write_new_snapshot(Operation& operation, const std::shared_ptr<Channel>& channel, const LogEntry& entry,
                                   Batch& batch, const WeightCopy* copy) {
  OpenTarget target =
      open_model(operation, locate(operation, channel, entry, copy == nullptr ? Needs::values : Needs::names));
  if (copy != nullptr) std::visit([&](Target& weights) { copy->lend_values_to(weights); }, target.content);
  Plan plan(target.weights(), target.weights().select_models({}));
  return write_snapshot(operation, target, plan, entry.version, batch);
}

StoredObject write_changed_files(const Channel& channel, const std::optional<StoredObject>& earlier,
                                 const std::map<std::string, FileChange>& changes, Batch& batch, Job& job) {
  const Snapshot before = earlier ? Snapshot::read(channel, *earlier) : Snapshot();
  Snapshot after{.removed = before.removed};
  std::vector<SnapshotFile> files;
  for (const Snapshot::Member& file : before.files) {
    if (!changes.contains(file.name)) files.push_back(copied_file(file.name, file.open(channel, file.name), job));
  }
  for (const auto& [name, file] : changes) {
    if (file.after) {
      files.push_back(copied_file(name, file.after, job));
      after.removed.erase(name);
    } else {
      after.removed.insert(name);
    }
  }
  return write_manifest(batch.object_name("files"), std::move(after), files, batch, job).manifest;
}

}  // namespace pt2kit
