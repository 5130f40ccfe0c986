#include "lib/sink/checkpoint_update.h"

#include <fcntl.h>
#include "formats/io/crc.h"
#include "formats/support/fail.h"

namespace pt2kit {

CheckpointUpdate::CheckpointUpdate(const File& lead, const Checkpoint& checkpoint, const Plan& plan, Job& job)
    : lead_(lead),
      checkpoint_(checkpoint),
      files_(plan.files),
      journal_path_(journal_path(checkpoint.lead)),
      patches_(journal_path_),
      update_{.lead = checkpoint.lead},
      changes_provenance_(plan.provenance != checkpoint.provenance) {
  std::vector<uint32_t> crcs(checkpoint.shards.size());
  const auto locate = [&](const Storage& storage) { return position_in(storage.entry, storage.offset); };
  for (const auto& [index, change] : patches_.stage(plan, locate, job)) {
    const Storage& storage = checkpoint.storages[index];
    const uint64_t following = checkpoint.shards[storage.entry].bytes->size() - storage.offset - storage.bytes->size();
    crcs[storage.entry] ^= crc_concat(change, 0, following);
  }
  if (patches_.size() > 0 || changes_provenance_) stage_headers(crcs);
  for (size_t i = 0; plan.provenance.describes_values() && i < crcs.size(); ++i) {
    const Checkpoint::Shard& shard = checkpoint.shards[i];
    crcs[i] ^= shard.crc ? *shard.crc : crc_of(*shard.bytes, job);
  }
  update_.version = checkpoint.version_file(plan.provenance, crcs, plan.files);
  // The version alone changes under the same protocol, which needs a file to mark.
  if (update_.shards.empty()) position_in(0, 0);
}

PatchSet::Position CheckpointUpdate::position_in(size_t shard, uint64_t offset) {
  const auto [number, is_new] = numbers_.emplace(shard, update_.shards.size());
  if (is_new) update_.shards.push_back({checkpoint_.shards[shard].name, checkpoint_.shards[shard].bytes->size()});
  return {number->second, offset};
}

void CheckpointUpdate::stage_headers(std::vector<uint32_t>& crc_changes) {
  constexpr uint64_t kAfterMark = kHeaderMarkOffset + 1;
  for (size_t i = 0; !checkpoint_.version_keys.empty() && i < checkpoint_.shards.size(); ++i) {
    const ByteSource& file = *checkpoint_.shards[i].bytes;
    const std::string header = header_without(file, checkpoint_.version_keys);
    if (header.empty()) continue;
    const std::string after = header.substr(1);
    const std::string before = file.read_string(kAfterMark, after.size());
    patches_.add(position_in(i, kAfterMark), before, after);
    crc_changes[i] ^= crc_after_change(0, as_bytes(before), as_bytes(after), file.size() - kAfterMark - after.size());
  }
}

void CheckpointUpdate::stage_files(Operation& operation) {
  const Path top = parent_folder(checkpoint_.lead);
  for (const auto& [name, file] : files_) {
    for (Path folder = top; const Path& part : Path(name).parent_path()) {
      folder /= part;
      if (std::error_code ignored; std::filesystem::is_symlink(folder, ignored))
        refuse("{} is a symbolic link, so others may share its files; write a copy with -o", folder.string());
    }
    update_.replaced.emplace(name, file.after != nullptr);
    if (!file.after) continue;
    operation.create_folders_for(top, name);
    OutputFile staged(update_.staged_path(name), OutputFile::Links::replace, operation.readers());
    if (struct stat status{}; stat((top / name).c_str(), &status) == 0) staged.take_permissions(status);
    staged.write_all(0, *file.after);
    staged.publish();
  }
}

void CheckpointUpdate::write_shards(Job& job) {
  patches_.journal().describe(update_.description(), !update_.replaced.empty());
  patches_.journal().publish({}, update_.open(0).status());
  update_.begin();
  for (uint32_t number = 0; number < update_.shards.size(); ++number) {
    const File file = update_.open(number);
    patches_.write(number, file, job);
    file.sync();
  }
  update_.decide();
}

void CheckpointUpdate::stamp_shards() const {
  if (!update_.version) return;
  for (const auto& [name, digest] : update_.version->files)
    stamp_crc(File::open(parent_folder(checkpoint_.lead) / name, O_RDONLY), digest.crc);
}

uint64_t CheckpointUpdate::commit(Operation& operation) {
  if (patches_.size() == 0 && !changes_provenance_ && files_.empty()) return 0;
  for (const auto& [shard, number] : numbers_) {
    update_.open(number);  // Opening every file first finds an unwritable file before any file is marked.
    if (const std::string& name = checkpoint_.shards[shard].bytes->name(); !operation.inputs().find(name))
      fail_conflict("{} was replaced while it was being changed", name);
  }
  bool is_decided = false;
  try {
    stage_files(operation);
    write_shards(operation.job());
    is_decided = true;
    update_.complete();
    operation.try_afterwards("the update is complete, but", [&] { remove_journal(journal_path_); });
  } catch (const std::exception& cause) {
    try {
      if (is_present(journal_path_)) is_decided |= recover(lead_, journal_path_) == Recovery::completed;
      update_.remove_staged_files();
    } catch (const Error& second) {
      fail_io("{}. Recovering failed too ({}): keep {}, and the next apply-delta that writes will try again",
              cause.what(), second.what(), journal_path_.string());
    }
    if (!is_decided) throw;
  }
  operation.try_afterwards("the update is complete, but", [&] { stamp_shards(); });
  return patches_.size();
}

}  // namespace pt2kit
