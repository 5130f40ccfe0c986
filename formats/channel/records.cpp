#include "formats/channel/records.h"

#include "formats/io/sha256.h"
#include "formats/support/fail.h"

namespace pt2kit {
namespace {

/// An entry of format 1 follows the entry before it, and has the first version's files.
void add_members_of_format_1(LogEntry& entry) {
  entry.bases = {entry.version};
  entry.from = entry.number - 1;
  entry.depth = entry.number - entry.snapshot_at;
  if (entry.delta.has_value() != (entry.number > 1)) fail_damaged("its members contradict each other");
}

void add_members_of_format_2(LogEntry& entry, const Json& json) {
  for (const Json& base : to_array(json.at("bases"))) entry.bases.push_back(to_text(base));
  entry.meta = meta_in(json);
  entry.from = count_at(json, "from");
  entry.depth = count_at(json, "depth");
  entry.files = StoredObject::from(json.at("files"));
  entry.files_at = count_at(json, "files_at");
  entry.graph_at = count_at(json, "graph_at");
  entry.kind = name_at(json, "kind");
  entry.dtype = name_at(json, "dtype");
}

bool is_consistent(const LogEntry& entry) {
  const bool has_weights = entry.from == 0 ? entry.snapshot && !entry.delta : entry.delta || entry.reverts_to;
  return has_weights && entry.from < entry.number && entry.snapshot_at > 0 && entry.snapshot_at <= entry.number &&
         entry.snapshot.has_value() == (entry.snapshot_at == entry.number) &&
         (!entry.reverts_to || (entry.reverts_to > 0U && entry.reverts_to < entry.number));
}

}  // namespace

std::string name_key(const std::string& version, uint64_t use) {
  return fmt::format("names/{}{}.json", sha256_of(as_bytes(version)), use > 1 ? fmt::format(".{}", use) : "");
}

std::vector<std::string> bases_for(const std::vector<std::string>& names) {
  constexpr size_t kMostBases = 3;
  std::vector<std::string> bases;
  for (const std::string& name : names) {
    if (!name.empty() && bases.size() < kMostBases && std::ranges::count(bases, name) == 0) bases.push_back(name);
  }
  return bases;
}

LogEntry LogEntry::read(const Record& record) {
  const Json& json = record.members;
  LogEntry entry{.number = count_at(json, "number"),
                 .version = name_at(json, "version"),
                 .time = time_at(json),
                 .parent = to_text(json.at("parent")),
                 .delta = StoredObject::from(json.at("delta")),
                 .reverts_to = json.contains("reverts_to") ? std::optional(count_at(json, "reverts_to")) : std::nullopt,
                 .snapshot = StoredObject::from(json.at("snapshot")),
                 .snapshot_at = count_at(json, "snapshot_at"),
                 .snapshot_bytes = count_at(json, "snapshot_bytes"),
                 .delta_bytes = count_at(json, "delta_bytes"),
                 .adapters = MergedAdapters::from(member_or_null(json, "adapters")),
                 .hash = record.hash,
                 .text = record.text,
                 .is_of_format_1 = record.is_of_format_1()};
  if (entry.is_of_format_1) {
    add_members_of_format_1(entry);
  } else {
    add_members_of_format_2(entry, json);
  }
  if (!is_consistent(entry)) fail_damaged("its members contradict each other");
  return entry;
}

Json LogEntry::members() const {
  Json json = {{"number", number},
               {"version", version},
               {"bases", bases},
               {"time", time_text(time)},
               {"from", from},
               {"parent", parent},
               {"delta", StoredObject::json_of(delta)},
               {"snapshot", StoredObject::json_of(snapshot)},
               {"snapshot_at", snapshot_at},
               {"snapshot_bytes", snapshot_bytes},
               {"depth", depth},
               {"delta_bytes", delta_bytes},
               {"files", StoredObject::json_of(files)},
               {"files_at", files_at},
               {"graph_at", graph_at},
               {"kind", kind},
               {"dtype", dtype}};
  if (reverts_to) json["reverts_to"] = *reverts_to;
  if (!adapters.empty()) json["adapters"] = adapters.json();
  if (!meta.empty()) json["meta"] = meta;
  return json;
}

LogEntry LogEntry::successor(uint64_t new_number) const {
  // A revert of a revert skips it, so that reverts alone never make a chain longer.
  const bool is_bare = !delta && !snapshot;
  return {.number = new_number,
          .from = is_bare ? from : number,
          .parent = is_bare ? parent : hash,
          .snapshot_at = snapshot_at,
          .snapshot_bytes = snapshot_bytes,
          .depth = is_bare ? depth : depth + 1,
          .delta_bytes = delta_bytes,
          .files = files,
          .files_at = files_at,
          .graph_at = graph_at,
          .kind = kind,
          .dtype = dtype,
          .adapters = adapters};
}

PruneRecord PruneRecord::read(const Record& record) {
  const Json& json = record.members;
  PruneRecord prune{count_at(json, "number"), count_at(json, "first"), time_at(json)};
  if (record.is_of_format_1()) {
    if (const std::optional<StoredObject> manifest = StoredObject::from(json.at("snapshot")))
      prune.snapshots.push_back({prune.first, to_text(json.at("first_hash")), *manifest});
    return prune;
  }
  for (const Json& item : to_array(json.at("snapshots"))) {
    if (const std::optional<StoredObject> manifest = StoredObject::from(item.at("snapshot")))
      prune.snapshots.push_back({count_at(item, "entry"), to_text(item.at("entry_hash")), *manifest});
  }
  return prune;
}

Json PruneRecord::members() const {
  Json list = Json::array();
  for (const auto& [entry, entry_hash, manifest] : snapshots)
    list.push_back({{"entry", entry}, {"entry_hash", entry_hash}, {"snapshot", StoredObject::json_of(manifest)}});
  return {{"number", number}, {"first", first}, {"time", time_text(time)}, {"snapshots", std::move(list)}};
}

std::optional<StoredObject> PruneRecord::snapshot_of(const LogEntry& entry) const {
  const auto found = std::ranges::find(snapshots, entry.hash, &Snapshot::entry_hash);
  return entry.snapshot || found == snapshots.end() ? entry.snapshot : found->manifest;
}

TagRecord TagRecord::read(const Record& record) {
  const Json& json = record.members;
  TagRecord move{count_at(json, "number"), time_at(json), name_at(json, "tag"), meta_in(json)};
  for (const auto& [name, tagged] : to_object(json.at("tags")))
    move.tags[name] = {count_at(tagged, "entry"), to_text(tagged.at("entry_hash"))};
  return move;
}

Json TagRecord::members() const {
  Json all = Json::object();
  for (const auto& [name, tagged] : tags)
    add_member(all, name, {{"entry", tagged.entry}, {"entry_hash", tagged.entry_hash}});
  Json json = {{"number", number}, {"time", time_text(time)}, {"tag", tag}, {"tags", std::move(all)}};
  if (!meta.empty()) json["meta"] = meta;
  return json;
}

}  // namespace pt2kit
