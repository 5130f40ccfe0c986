#include "lib/sink/checkpoint_copy.h"

#include <set>
#include "formats/checkpoint/checkpoint.h"
#include "formats/checkpoint/safetensors.h"
#include "formats/io/patched_bytes.h"
#include "formats/support/fail.h"
#include "formats/support/limits.h"
#include "formats/support/text.h"
#include "lib/open/other_files.h"
#include "lib/sink/edited_entry.h"

namespace pt2kit {
namespace {

class CheckpointWriter {
 public:
  CheckpointWriter(Operation& operation, const Checkpoint& checkpoint, const Plan& plan)
      : operation_(operation), checkpoint_(checkpoint), plan_(plan), runs_(shard_runs(checkpoint, plan)) {}

  uint64_t write_file(const Path& output) {
    write_shard(0, create(output));
    auto record = checkpoint_.version_file(plan_.provenance, crcs_, plan_.files);
    if (record) record->files = {{output.filename().string(), record->files.begin()->second}};
    write_version(record, output);
    return size_;
  }

  uint64_t write_folder(const Path& output, const OtherFiles& others) {
    const Path folder = parent_folder(checkpoint_.lead);
    const Path lead = checkpoint_.lead.filename();
    std::map<Path, Bytes> copies;
    for (const Path& name : others.files) copies[name] = operation_.inputs().open(folder / name);
    for (const auto& [name, file] : plan_.files) {
      copies[name] = file.after;
      if (!file.after) operation_.remove_afterwards(output / name);
    }
    std::erase_if(copies, [](const auto& entry) { return !entry.second; });
    refuse_other_checkpoint(output, copies);
    operation_.create_folder(output, folder);
    for (const Path& name : others.folders) operation_.create_folder(output / name, folder / name);
    for (const auto& [name, file] : plan_.files) operation_.create_folders_for(output, name);
    for (size_t shard = 0; shard < checkpoint_.shards.size(); ++shard) {
      const std::string& name = checkpoint_.shards[shard].name;
      if (plan_.files.contains(name)) {
        crcs_.push_back(0);  // The shard's component is removed.
      } else {
        write_shard(shard, create(output / name));
      }
    }
    for (const auto& [name, bytes] : copies) {
      if (name != lead) copy(bytes, output / name);
    }
    write_version(checkpoint_.version_file(plan_.provenance, crcs_, plan_.files), output / lead);
    // An index appears last, so that it never names a shard that is not there.
    if (copies.contains(lead)) copy(copies.at(lead), output / lead);
    return size_;
  }

 private:
  void refuse_other_checkpoint(const Path& output, const std::map<Path, Bytes>& copies) const {
    for (const Path& path : is_folder(output) ? checkpoint_files(output, operation_.inputs()) : std::vector<Path>()) {
      if (!copies.contains(path.filename()) &&
          std::ranges::count(checkpoint_.shards, path.filename().string(), &Checkpoint::Shard::name) == 0)
        refuse("{} is there already, and a reader could take it for the new weights; remove it or name another folder",
               path.string());
    }
  }

  OutputFile& create(const Path& path) { return operation_.create(path, OutputFile::Links::replace); }

  /// Returns the CRC, if it is wanted.
  uint32_t write(PartRun run, const Path& original, OutputFile& file, Checksums checksums) {
    constexpr size_t kMostOpen = 64;
    if (struct stat status{}; stat(original.c_str(), &status) == 0)
      fchmod(file.file().descriptor(), (status.st_mode & 0777) | S_IWUSR);
    // A run whose CRC is known is copied by the kernel.
    if (checksums == Checksums::none) run.crc = 0;
    std::vector<PartRun> runs{std::move(run)};
    size_ += runs[0].size();
    file.reserve(runs[0].size());
    write_runs(runs, file, checksums, operation_.job());
    const uint32_t crc = runs[0].crc.value_or(0);
    if (checksums == Checksums::crc32) stamp_crc(file.file(), crc);
    if (++count_ > kMostOpen) file.set_aside();
    return crc;
  }

  void copy(const Bytes& bytes, const Path& path) {
    write({{part_of(bytes)}}, bytes->name(), create(path), Checksums::none);
  }

  void write_shard(size_t index, OutputFile& file) {
    crcs_.push_back(write(std::move(runs_[index]), checkpoint_.shards[index].bytes->name(), file,
                          plan_.provenance.describes_values() ? Checksums::crc32 : Checksums::none));
  }

  void write_version(const std::optional<VersionFile>& record, const Path& lead) {
    if (!record) return operation_.remove_afterwards(VersionFile::path_beside(lead));
    if (is_same_file(lead, checkpoint_.lead)) operation_.allow_replacing(VersionFile::path_beside(lead));
    // The version file comes first. Alone it says nothing, whereas weights without it would not be recognized as a
    // replica.
    const std::string text = record->text();
    operation_.create_first(VersionFile::path_beside(lead)).write(0, as_bytes(text));
    size_ += text.size();
  }

  Operation& operation_;
  const Checkpoint& checkpoint_;
  const Plan& plan_;
  std::vector<PartRun> runs_;  // The run of each shard.
  std::vector<uint32_t> crcs_;
  uint64_t size_ = 0;
  size_t count_ = 0;
};

}  // namespace

std::vector<PartRun> shard_runs(const Checkpoint& checkpoint, const Plan& plan) {
  const StorageEdits edits = plan.edits_by_storage();
  std::vector<std::vector<size_t>> edited(checkpoint.shards.size());
  for (const auto& [storage, unused] : edits) edited[checkpoint.storages[storage].entry].push_back(storage);
  std::vector<PartRun> runs;
  for (const Checkpoint::Shard& shard : checkpoint.shards) {
    Bytes bytes = shard.bytes;
    const std::string header = checkpoint.version_keys.empty() ? "" : header_without(*bytes, checkpoint.version_keys);
    if (!header.empty())
      bytes = patched_bytes(bytes, {{kHeaderMarkOffset, header.size(), std::make_shared<std::string>(header)}});
    runs.push_back(edited_entry(bytes, checkpoint, edited[runs.size()], edits).run);
  }
  return runs;
}

uint64_t write_changed_checkpoint(Operation& operation, const Checkpoint& checkpoint, const Plan& plan,
                                  const Path& output) {
  CheckpointWriter writer(operation, checkpoint, plan);
  if (!checkpoint.is_folder) return writer.write_file(output);
  const OtherFiles others = list_other_files(operation.inputs(), checkpoint, [&](const Path& name) {
    return plan.dropped_files.contains(name) || is_same_file(parent_folder(checkpoint.lead) / name, output);
  });
  if (!others.left_out.empty())
    operation.warn(fmt::format("{} is not copied, since it describes the old files", join(others.left_out, " and ")));
  return writer.write_folder(output, others);
}

void make_room_for_undo(Operation& operation, const Checkpoint& checkpoint, const Path& output, const Path& undo) {
  if (!checkpoint.is_folder) return;
  if (!output.empty()) operation.create_folder(output, parent_folder(checkpoint.lead));
  const bool takes_all_files =
      checkpoint.lead.extension() == ".safetensors" && checkpoint.lead.filename() != "model.safetensors";
  const bool lies_among_them =
      is_same_file(parent_folder(undo), output) || is_same_file(parent_folder(undo), parent_folder(checkpoint.lead));
  if (takes_all_files && lies_among_them && undo.extension() == ".safetensors")
    fail_usage("{} would be taken for a shard of the checkpoint; put it in another folder", undo.string());
}

}  // namespace pt2kit
