#include "lib/describe/channel_info.h"

namespace pt2kit {
namespace {

std::string name_of_entry(Channel& channel, uint64_t number) {
  std::string name = fmt::format("#{}", number);
  damage_in([&] { name = channel.entry(number).version; });
  return name;
}

}  // namespace

std::vector<VersionInfo> list_versions(Channel& channel) {
  const PruneRecord prune = channel.newest_prune();
  const std::map<std::string, TagRecord::Tagged> tags = channel.tags();
  std::vector<VersionInfo> versions;
  for (const uint64_t number : channel.kept_numbers(prune)) {
    damage_in([&] {
      const LogEntry& entry = channel.entry(number);
      VersionInfo version{.version = entry.version,
                          .number = number,
                          .time = time_text(entry.time),
                          .delta_bytes = entry.delta && (number > prune.first || !prune.snapshot_of(entry))
                                             ? entry.delta->total_bytes()
                                             : 0,
                          .snapshot_bytes = prune.snapshot_of(entry) ? entry.snapshot_bytes : 0,
                          .meta = entry.meta};
      if (entry.reverts_to) version.reverts = name_of_entry(channel, *entry.reverts_to);
      for (const auto& [name, tag] : tags) {
        if (tag.entry == number) version.tags.push_back(name);
      }
      versions.push_back(std::move(version));
    });
  }
  return versions;
}

std::vector<TagMove> list_tag_moves(Channel& channel) {
  constexpr uint64_t kMostMoves = 100;
  const uint64_t last = channel.tags_end().number;
  std::vector<std::optional<TagRecord>> records(std::min(last, kMostMoves));
  channel.for_each(records.size(), [&](size_t i) {
    damage_in([&] { records[i] = channel.read<TagRecord>(last - records.size() + 1 + i); });
  });
  std::vector<TagMove> moves;
  for (const std::optional<TagRecord>& record : records) {
    if (!record) continue;
    TagMove& move = moves.emplace_back(TagMove{record->tag, std::nullopt, time_text(record->time), record->meta});
    if (record->tags.contains(record->tag)) move.version = name_of_entry(channel, record->tags.at(record->tag).entry);
  }
  return moves;
}

}  // namespace pt2kit
