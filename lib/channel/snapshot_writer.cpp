#include "lib/channel/snapshot_writer.h"

#include "formats/io/sha256.h"
#include "formats/support/text.h"
#include "lib/open/location.h"
#include "lib/open/other_files.h"
#include "lib/sink/archive_draft.h"
#include "lib/sink/checkpoint_copy.h"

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

bool stays_behind(const Path& name) {
  // A hidden file may well hold a secret.
  if (name.filename().native().starts_with('.')) return true;
  return !name.has_parent_path() && matches_any({"*.safetensors",
                                                 "*.index.json",
                                                 "*.bin",
                                                 "*.pt",
                                                 "*.pth",
                                                 "*.pt2",
                                                 "*.ckpt",
                                                 "*.distcp",
                                                 "trainer_state.json",
                                                 "*.h5",
                                                 "*.msgpack",
                                                 "*.ot",
                                                 "*.onnx",
                                                 "*.onnx_data",
                                                 "*.tflite",
                                                 "*.gguf",
                                                 "adapter_config.json",
                                                 "original",
                                                 "onnx",
                                                 "openvino",
                                                 "coreml",
                                                 "checkpoint-[0-9]*",
                                                 "global_step[0-9]*"},
                                                name.string());
}

}  // namespace

std::vector<Path> companions_of(const InputFiles& inputs, const Checkpoint& checkpoint,
                                std::vector<std::string>& left_out) {
  if (!checkpoint.is_folder) return {};
  const bool keeps_lead = !checkpoint.shards.empty();
  OtherFiles others = list_other_files(inputs, checkpoint, [&](const Path& name) {
    if (name == checkpoint.lead.filename()) return !keeps_lead;
    const bool skips = (stays_behind(name) && name != "training_args.bin") || !is_snapshot_name(name.string());
    if (skips) left_out.push_back(name.string());
    return skips;
  });
  return std::move(others.files);
}

std::vector<SnapshotFile> companion_files(Operation& operation, const Checkpoint& checkpoint,
                                          std::vector<std::string>& left_out) {
  std::vector<SnapshotFile> files;
  for (const Path& name : companions_of(operation.inputs(), checkpoint, left_out))
    files.push_back(file_of(name.string(), {{part_of(operation.inputs().open(parent_folder(checkpoint.lead) / name))}},
                            operation.job()));
  return files;
}

std::vector<SnapshotFile> weight_files_of(Operation& operation, const OpenTarget& target, const std::string& version) {
  const auto plan = std::make_shared<Plan>(target.weights(), target.weights().select_models({}));
  plan->notes = {.version = version, .stand_in_inputs = plan->notes.stand_in_inputs};
  const auto* checkpoint = std::get_if<Checkpoint>(&target.content);
  if (checkpoint == nullptr)
    return {{"", [plan, &target, &operation](const OutputFile& file) {
               ArchiveDraft(target.archive().container, *plan).write(file, operation.job());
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
  for (const SnapshotFile& file : files) {
    const std::string object = snapshot.object_of(snapshot.files.size());
    const std::unique_ptr<OutputFile> output = batch.begin(object);
    file.write(*output);
    snapshot.files.push_back(Snapshot::Member::of(file.name, *file_bytes(output->file().duplicate()), job));
    batch.finish(object, *output);
  }
  const std::string text = snapshot.manifest_text();
  const std::unique_ptr<OutputFile> output = batch.begin(snapshot.manifest);
  output->write(0, as_bytes(text));
  batch.finish(snapshot.manifest, *output);
  return {{snapshot.manifest, text.size(), sha256_of(as_bytes(text))}, snapshot.bytes()};
}

WrittenSnapshot fold_snapshot(Operation& operation, const std::shared_ptr<Channel>& channel,
                              std::vector<LogEntry> entries, Batch& batch) {
  const std::string version = entries.back().version;
  const OpenTarget target = open_model(operation, locate(operation, channel, std::move(entries)).path);
  std::vector<SnapshotFile> files = weight_files_of(operation, target, version);
  if (const auto* checkpoint = std::get_if<Checkpoint>(&target.content)) {
    std::vector<std::string> left_out;
    std::ranges::move(companion_files(operation, *checkpoint, left_out), std::back_inserter(files));
  }
  return write_snapshot(batch, files, operation.job());
}

}  // namespace pt2kit
