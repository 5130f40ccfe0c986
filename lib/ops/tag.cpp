#include "formats/channel/channel_writer.h"
#include "formats/support/text.h"
#include "lib/channel/stored_version.h"
#include "lib/open/location.h"
#include "pt2kit/channel.h"

namespace pt2kit {
namespace {

// A version that is given no name is called by its number, so a tag must not look like one.
void check_tag_name(const std::string& name) {
  check_name_text("a tag", name, kTagBytes);
  if (name.starts_with('#') || printable(name) != name || name.find_first_not_of("0123456789") == std::string::npos)
    fail_usage(
        "'{}' cannot be a tag: a tag has no control character, does not begin with #, and is not empty or only digits. "
        "The tag comes before the version",
        printable(name));
}

/// The entry that a tag names. Only its number is set if its record is lost.
std::optional<LogEntry> entry_of_tag(Channel& channel, const TagRecord& record, const std::string& name) {
  const auto found = record.tags.find(name);
  if (found == record.tags.end()) return std::nullopt;
  LogEntry entry{.number = found->second.entry, .version = fmt::format("#{}", found->second.entry)};
  damage_in([&] { entry = channel.entry(entry.number); });
  entry.hash = found->second.entry_hash;
  return entry;
}

/// The entry of a version that a tag may name.
LogEntry entry_to_tag(Channel& channel, const std::string& version) {
  const LogEntry entry = channel.version(version);
  StoredVersion stored;
  stored.move_to(channel, entry);
  stored.check_all_present(channel);
  return entry;
}

std::string lost_move_warning(const std::string& damage, const TagRecord& last_sound) {
  std::vector<std::string> places;
  for (const auto& [name, tagged] : last_sound.tags)
    places.push_back(fmt::format("{} was #{}", printable(name), tagged.entry));
  return fmt::format("{}. The tags go on from before that move, so check them: {}", damage, join(places, ", "));
}

/// Returns nothing if another writer moved a tag first.
std::optional<TagReport> try_move(Channel& channel, const std::string& name, const TagOptions& options) {
  const LogEnd<TagRecord>& end = channel.tags_end();
  TagRecord move = end.last.value_or(TagRecord());
  const std::optional<LogEntry> before = entry_of_tag(channel, move, name);
  if (!options.if_at.empty()) end.sound();
  if (!options.if_at.empty() && !(before && Channel::is_called(*before, options.if_at)))
    fail_conflict("the tag {} names {}, and --if-at demands {}", printable(name),
                  before ? "version " + printable(before->version) : "no version", printable(options.if_at));
  TagReport report;
  if (end.damage) report.warnings.push_back(lost_move_warning(*end.damage, move));
  if (before) report.previous_version = before->version;
  if (options.version.empty()) {
    if (!before) fail_not_found("{} has no tag {}", channel.name(), printable(name));
    move.tags.erase(name);
  } else {
    if (!before && channel.number_of(name))
      refuse("{} is a version of {}, so no tag may have that name", printable(name), channel.name());
    if (!before && move.tags.size() >= kMostTags) refuse("a channel has at most {} tags", kMostTags);
    const LogEntry entry = entry_to_tag(channel, options.version);
    report.version = entry.version;
    report.number = entry.number;
    if (before && before->hash == entry.hash && options.meta.empty() && !end.damage) return report;
    move.tags[name] = {entry.number, entry.hash};
  }
  report.changed = commit_tag(channel, {end.number + 1, time_now(), name, options.meta, std::move(move.tags)});
  return report.changed ? std::optional(report) : std::nullopt;
}

}  // namespace

TagReport tag(const Path& channel, const std::string& name, const TagOptions& options, const Execution& execution) {
  check_tag_name(name);
  check_meta(options.meta);
  return operate(execution, OnDamage::ignore, [&](Operation& operation) {
    for (unsigned lost = 1;; ++lost) {
      if (std::optional<TagReport> report = try_move(*open_channel_to_write(operation, channel), name, options))
        return std::move(*report);
      back_off(shown_location(channel), lost, operation.job());
    }
  });
}

}  // namespace pt2kit
