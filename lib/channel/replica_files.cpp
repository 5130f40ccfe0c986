#include "lib/channel/replica_files.h"

#include "formats/checkpoint/model_config.h"
#include "formats/io/sha256.h"
#include "formats/support/pattern.h"
#include "lib/open/model_files.h"

namespace pt2kit {
namespace {

std::string without_version(const std::string& shard) {
  return Pattern(R"(-v[0-9]+-[0-9a-f]{6}(\.safetensors)$)", fail_invalid).replace(shard, "$1");
}

}  // namespace

std::string shard_name_for(const std::string& name, const LogEntry& version) {
  const Path plain = without_version(name);
  return fmt::format("{}-v{}-{}{}", Path(plain).replace_extension().string(), version.number, version.hash.substr(0, 6),
                     plain.extension().string());
}

std::map<std::string, std::string> digests_of_other_files(const Snapshot& version,
                                                          const std::set<std::string>& weights) {
  std::set<std::string> passed_over{std::string(kTrainerSettingsName)};
  for (const std::string& name : weights) passed_over.insert(without_version(name));
  std::map<std::string, std::string> digests;
  for (const Snapshot::Member& file : version.files) {
    if (!passed_over.contains(without_version(file.name)))
      digests[file.name] = sha256_of(as_bytes(file.blocks)).substr(0, 32);
  }
  return digests;
}

OtherFileChanges plan_other_files(const Channel& channel, const Snapshot& version, const LogEntry& entry,
                                  const std::set<std::string>& weights, const Path& replica,
                                  const std::optional<std::map<std::string, std::string>>& record, const Job& job) {
  const std::map<std::string, std::string> before = record.value_or(std::map<std::string, std::string>());
  OtherFileChanges changes{.digests = digests_of_other_files(version, weights)};
  for (const Snapshot::Member& file : version.files) {
    if (!changes.digests.contains(file.name)) continue;
    const Path path = replica / file.name;
    const std::string& digest = changes.digests.at(file.name);
    // An earlier release kept no record, and its channels never changed a file.
    const bool is_as_pulled =
        before.contains(file.name) ? before.at(file.name) == digest : !record && entry.files_at == 0;
    if (is_present(path) &&
        (is_as_pulled || Snapshot::Member::of(file.name, *open_bytes(path), job).has_content_of(file)))
      continue;
    if (is_as_pulled) changes.restored.push_back(file.name);
    changes.files[file.name] = {file.name, nullptr, file.open(channel, file.name)};
  }
  // A version with no config at all has lost its files, which a server still needs.
  const bool has_lost_files = before.contains(kConfigName) && version.find(kConfigName) == nullptr;
  for (const auto& [name, digest] : before) {
    if (version.find(name) != nullptr || !is_snapshot_name(name)) continue;
    if (has_lost_files) {
      changes.digests[name] = digest;
    } else {
      changes.files[name] = {name, nullptr, nullptr};
    }
  }
  return changes;
}

}  // namespace pt2kit
