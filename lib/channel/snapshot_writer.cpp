#include "lib/channel/snapshot_writer.h"

#include "formats/io/sha256.h"
#include "formats/support/text.h"
#include "lib/open/location.h"
#include "lib/open/model_files.h"
#include "lib/open/other_files.h"
#include "lib/sink/checkpoint_copy.h"
#include "lib/sink/pending_archive.h"

namespace pt2kit {
namespace {

SnapshotFile file_of(std::string name, PartRun run, Job& job) {
  return {std::move(name), [run = std::move(run), &job](const OutputFile& file) {
            std::vector<PartRun> runs{run};
            runs[0].crc = 0;  // A run whose CRC is known is copied by the kernel.
            file.reserve(run.size());
            write_runs(runs, file, Checksums::none, job);
          }};
}

void add_file(Snapshot& snapshot, const SnapshotFile& file, Batch& batch, Job& job) {
  const size_t index = snapshot.files.size();
  const std::unique_ptr<OutputFile> output = batch.begin(snapshot.object_of(index));
  file.write(*output);
  const Bytes content = file_bytes(output->file().duplicate());
  const std::unique_ptr<OutputFile> pages =
      content->size() >= kSmallestPagedFile ? batch.begin(snapshot.pages_object_of(index)) : nullptr;
  snapshot.files.push_back(Snapshot::Member::of(file.name, *content, job, pages.get()));
  batch.finish(snapshot.object_of(index), *output);
  if (pages) batch.finish(snapshot.pages_object_of(index), *pages);
}

}  // namespace

SnapshotFile copied_file(std::string name, const Bytes& content, Job& job) {
  return file_of(std::move(name), {{part_of(content)}}, job);
}

std::vector<SnapshotFile> weight_files_of(Operation& operation, const OpenTarget& target, const std::string& version) {
  const auto plan = std::make_shared<Plan>(target.weights(), target.weights().select_models({}));
  plan->provenance = {.version = version, .stand_in_inputs = plan->provenance.stand_in_inputs};
  const auto* checkpoint = std::get_if<Checkpoint>(&target.content);
  if (checkpoint == nullptr)
    return {{"", [plan, &target, &operation](const OutputFile& file) {
               PendingArchive(target.archive().container, *plan).write(file, operation.job());
             }}};
  std::vector<SnapshotFile> files;
  for (PartRun& run : shard_runs(*checkpoint, *plan))
    files.push_back(file_of(checkpoint->is_folder ? checkpoint->shards[files.size()].name : "model.safetensors",
                            std::move(run), operation.job()));
  return files;
}

WrittenSnapshot write_snapshot(Batch& batch, const std::vector<SnapshotFile>& files, Job& job) {
  Snapshot snapshot{batch.object_name("snapshot")};
  for (const SnapshotFile& file : files) {
    if (!is_utf8(file.name) || (!file.name.empty() && !is_snapshot_name(file.name)))
      refuse("a channel cannot hold a file named {}", printable(file.name));
  }
  for (const SnapshotFile& file : files) add_file(snapshot, file, batch, job);
  const std::string text = snapshot.manifest_text();
  const std::unique_ptr<OutputFile> output = batch.begin(snapshot.manifest);
  output->write(0, as_bytes(text));
  batch.finish(snapshot.manifest, *output);
  return {{snapshot.manifest, text.size(), sha256_of(as_bytes(text))}, snapshot.bytes()};
}

WrittenSnapshot write_new_snapshot(Operation& operation, const std::shared_ptr<Channel>& channel,
                                   std::vector<LogEntry> entries, Batch& batch, const WeightCopy* copy) {
  const std::string version = entries.back().version;
  Location& location = locate(operation, channel, std::move(entries));
  location.needs_values = copy == nullptr;
  OpenTarget target = open_model(operation, location);
  if (copy != nullptr) std::visit([&](Target& weights) { copy->lend_values_to(weights); }, target.content);
  std::vector<SnapshotFile> files = weight_files_of(operation, target, version);
  if (const auto* checkpoint = std::get_if<Checkpoint>(&target.content)) {
    // A channel that pt2kit 0.1 began may hold the Trainer's settings, and they are not published again.
    const auto is_settings = [](const Path& name) { return name == kTrainerSettingsName; };
    for (const Path& name : list_other_files(operation.inputs(), *checkpoint, is_settings).files) {
      const Bytes content = operation.inputs().open(parent_folder(checkpoint->lead) / name);
      files.push_back(copied_file(name.string(), content, operation.job()));
    }
  }
  return write_snapshot(batch, files, operation.job());
}

}  // namespace pt2kit
