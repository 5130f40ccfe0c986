#include "lib/channel/swap_sink.h"

#include "formats/io/crc.h"
#include "lib/channel/replica_files.h"
#include "lib/sink/checkpoint_copy.h"

namespace pt2kit {

std::vector<size_t> SwapSink::shards_to_write(Plan& plan) const {
  // A delta of format 1 also lists the tensors that it leaves alone.
  std::erase_if(plan.changes, [](const Change& change) { return change.elements == 0; });
  std::set<size_t> shards;
  for (const auto& [storage, edits] : plan.edits_by_storage()) shards.insert(source_.storages[storage].entry);
  for (size_t shard = 0; shard < source_.shards.size(); ++shard) {
    if (is_whole() || !source_.shards[shard].crc || !source_.version_keys.empty()) shards.insert(shard);
  }
  return {shards.begin(), shards.end()};
}

std::string SwapSink::name_of(const std::string& file) const {
  if (!replica_.is_folder) return replica_.lead.filename().string();
  const auto renamed = new_names_.find(file);
  return renamed == new_names_.end() ? file : renamed->second;
}

OutputFile& SwapSink::create(Operation& operation, const std::string& name, const std::string& replaced) {
  OutputFile& file = operation.create(swap_.stage(name), OutputFile::Links::replace);
  if (struct stat status{}; stat((parent_folder(replica_.lead) / replaced).c_str(), &status) == 0)
    file.take_permissions(status);
  return file;
}

// A shard that no index names must keep the name that its loader looks for.
void SwapSink::rename_shards(Operation& operation, const std::vector<size_t>& shards) {
  std::set<std::string> written;
  for (const size_t shard : shards) written.insert(source_.shards[shard].name);
  for (const std::string& index : source_.weight_files()) {
    if (!index.ends_with(".json")) continue;
    Json document = read_json(*operation.inputs().open(parent_folder(source_.lead) / index));
    bool has_changed = false;
    for (Json& file : document["weight_map"]) {
      const std::string name = (Path(index).parent_path() / to_text(file)).lexically_normal().string();
      if (!written.contains(name)) continue;
      if (!new_names_.contains(name)) new_names_[name] = shard_name_for(name, version_);
      file = Path(to_text(file)).replace_filename(Path(new_names_.at(name)).filename()).string();
      has_changed = true;
    }
    if (has_changed) create(operation, index, index).write(0, as_bytes(json_file_text(document)));
  }
}

// The new shard gets a fresh CRC, which must not vouch for bytes that have rotted. The disk is busy with the new shard
// meanwhile, so this read costs little time.
void SwapSink::check_old_shard(size_t shard, const Job& job) const {
  const Checkpoint::Shard& old = replica_.shards[shard];
  Job quiet({.threads = job.threads()});
  if (old.crc && crc_of(*old.bytes, quiet) != old.crc)
    fail_damaged("{} is damaged: its bytes do not match their CRC", old.bytes->name());
}

void SwapSink::run(Operation& operation, Plan& plan) {
  constexpr size_t kMostOpen = 64;
  if (is_whole()) {
    for (const std::string& name : replica_.weight_files()) swap_.remove(name);
    swap_.remove(VersionFile::path_beside(replica_.lead.filename()).string());
  }
  const std::vector<size_t> shards = shards_to_write(plan);
  rename_shards(operation, shards);
  std::vector<PartRun> runs = shard_runs(source_, plan);
  Checkpoint result;
  result.shards = source_.shards;
  std::vector<uint32_t> crcs;
  for (const Checkpoint::Shard& shard : source_.shards) crcs.push_back(shard.crc.value_or(0));
  for (const size_t shard : shards) {
    const std::string& name = source_.shards[shard].name;
    if (!is_whole()) swap_.remove(name);
    OutputFile& file =
        create(operation, result.shards[shard].name = name_of(name), replica_.is_folder ? name : name_of(name));
    std::vector<PartRun> one{std::move(runs[shard])};
    one[0].crc.reset();
    file.reserve(one[0].size());
    write_runs(one, file, Checksums::crc32, operation.job());
    stamp_crc(file.file(), crcs[shard] = one[0].crc.value_or(0));
    if (!is_whole()) check_old_shard(shard, operation.job());
    if (++open_files_ > kMostOpen) file.set_aside();
  }
  for (const auto& [name, file] : plan.files) {
    if (file.after) {
      OutputFile& output = create(operation, name, name);
      output.write_all(0, *file.after);
      output.set_aside();
    } else {
      swap_.remove(name);
    }
  }
  const std::string record = VersionFile::path_beside(name_of(source_.lead.filename().string())).string();
  if (const std::optional<VersionFile> version = result.version_file(plan.provenance, crcs, {}))
    create(operation, record, record).write(0, as_bytes(version->text()));
}

}  // namespace pt2kit
