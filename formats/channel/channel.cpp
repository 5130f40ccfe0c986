#include "formats/channel/channel.h"

#include "formats/support/fail.h"
#include "formats/support/text.h"

namespace pt2kit {

std::shared_ptr<Channel> Channel::find(const StoreAddress& address, const std::shared_ptr<Transfers>& transfers) {
  const Bytes file = address.store->open(key_below(address.key, kChannelMarkerKey), kChannelRecordBytes);
  if (!file) return nullptr;
  std::string marker = file->read_all(kChannelRecordBytes);
  // Some servers answer any path with a page.
  return trimmed(marker).starts_with('<') ? nullptr : std::make_shared<Channel>(address, std::move(marker), transfers);
}

const LogEnd<LogEntry>& Channel::log_end() {
  if (log_end_) return *log_end_;
  const LogEnd<LogEntry>& end = log_end_.emplace(find_end(hinted_end<LogEntry>()));
  if (end.last) entries_.emplace(end.last->number, *end.last);
  return end;
}

const LogEnd<PruneRecord>& Channel::prunes_end() {
  return prunes_end_ ? *prunes_end_ : prunes_end_.emplace(find_end(hinted_end<PruneRecord>()));
}

const LogEnd<TagRecord>& Channel::tags_end() {
  return tags_end_ ? *tags_end_ : tags_end_.emplace(find_end(hinted_end<TagRecord>()));
}

void Channel::forget_ends() {
  log_end_.reset();
  prunes_end_.reset();
  tags_end_.reset();
}

const LogEntry& Channel::entry(uint64_t number) {
  if (const auto found = entries_.find(number); found != entries_.end()) return found->second;
  // The hint stands in for the newest record, if that is lost.
  const std::optional<std::string> damage = damage_in([&] { entries_.emplace(number, read<LogEntry>(number)); });
  if (damage && (log_end().number != number || log_end().damage)) fail_damaged("{}", *damage);
  return entries_.at(number);
}

void Channel::prefetch(uint64_t first, uint64_t last) {
  // A record may name any number, so the work is done in parts, and ends at a part that has no entry.
  for (bool has_found = true; has_found && first <= last; first += kLongestChain) {
    std::vector<std::optional<LogEntry>> found(std::min(last - first + 1, kLongestChain));
    for_each(found.size(), [&](size_t i) {
      if (!entries_.contains(first + i)) damage_in([&] { found[i] = read<LogEntry>(first + i); });
    });
    for (std::optional<LogEntry>& one : found) {
      if (one) entries_.emplace(one->number, std::move(*one));
    }
    has_found = entries_.lower_bound(first) != entries_.lower_bound(first + found.size());
  }
}

void Channel::look_ahead(const std::optional<std::string>& text, std::optional<uint64_t> other) {
  if (log_end_ || tags_end_ || !store().is_remote()) return;
  if (!text) return read_entry_during(other, [&] { log_end(); });
  LogEnd<TagRecord> hinted;
  read_entry_during(other, [&] { hinted = hinted_end<TagRecord>(); });
  const std::map<std::string, TagRecord::Tagged> tags = hinted.last.value_or(TagRecord()).tags;
  read_entry_during(tags.contains(*text) ? std::optional(tags.at(*text).entry) : std::nullopt,
                    [&] { tags_end_ = find_end(hinted); });
}

void Channel::read_entry_during(std::optional<uint64_t> number, const std::function<void()>& work) {
  if (!number || entries_.contains(*number)) return work();
  std::optional<LogEntry> found;
  for_each(2, [&](size_t task) {
    if (task == 0) return work();
    damage_in([&] { found = read<LogEntry>(*number); });
  });
  if (found) remember(*found);
}

std::vector<uint64_t> Channel::kept_numbers(const PruneRecord& prune) {
  std::set<uint64_t> tagged;
  for (const auto& [label, tag] : tags()) {
    if (tag.entry < prune.first) tagged.insert(tag.entry);
  }
  std::vector<uint64_t> numbers(tagged.begin(), tagged.end());
  constexpr uint64_t kMostKept = 10'000'000;
  const uint64_t last = log_end().number;
  if (prune.first > last && prune.number > 0)
    fail_damaged("{} has lost entries: it ends at {}, and a prune kept entry {}", name(), last, prune.first);
  if (last > prune.first + kMostKept) fail_damaged("{} is damaged: it claims {} entries", name(), last);
  prefetch(prune.first, last);
  for (uint64_t number = prune.first; number <= last; ++number) numbers.push_back(number);
  return numbers;
}

const LogEntry& Channel::source_of(const LogEntry& later, uint64_t floor) {
  constexpr uint64_t kAtOnce = 64;
  if (!entries_.contains(later.from) && floor < later.from)
    prefetch(later.from - std::min(later.from - floor, kAtOnce), later.from);
  const LogEntry& earlier = entry(later.from);
  if (earlier.hash != later.parent)
    fail_damaged("{} does not follow the entry {}, so one of them is from another history",
                 name_of_file(key_of_record<LogEntry>(later.number)), later.from);
  return earlier;
}

// The first use's record is also the hint for the later ones.
Channel::NameUse Channel::last_use_of(const std::string& version) const {
  NameUse last;
  const auto take = [&](const std::string& key, const Record& record) {
    reading_record(name_of_file(key), [&] {
      if (record.members.at("version") != version) fail_damaged("it names another version");
      last.entry = std::max(last.entry, count_at(record.members, "number"));
      last.use = record.members.contains("use") ? count_at(record.members, "use") : 1;
    });
  };
  damage_in([&] {
    if (const std::optional<Record> first = read_record(name_key(version))) take(name_key(version), *first);
  });
  std::optional<std::string> text;
  const uint64_t use =
      probe_after(std::max<uint64_t>(last.use, 1), [&](uint64_t later) { return name_key(version, later); }, text);
  if (text) take(name_key(version, use), parse(name_key(version, use), *text));
  return last;
}

// Only the newest version may still lack its name's record.
std::optional<uint64_t> Channel::number_of(const std::string& version) {
  if (const std::optional<LogEntry>& last = log_end().last; last && last->version == version) return last->number;
  const uint64_t number = last_use_of(version).entry;
  return number == 0 ? std::nullopt : std::optional(number);
}

std::string Channel::default_name(uint64_t number) {
  const std::string text = std::to_string(number);
  bool is_taken = true;
  // A racing publisher may have recorded this very number, and then this attempt will lose anyway.
  damage_in([&] { is_taken = number_of(text).value_or(number) < number; });
  return is_taken ? "#" + text : text;
}

bool Channel::is_called(const LogEntry& entry, const std::string& text) {
  return entry.version == text || text == fmt::format("#{}", entry.number);
}

const LogEntry& Channel::tagged_entry(const std::string& tag, const TagRecord::Tagged& tagged) {
  const LogEntry& found = entry(tagged.entry);
  if (found.hash != tagged.entry_hash)
    fail_damaged("the tag {} of {} names a version of another history; move it with 'pt2 tag'", printable(tag), name());
  return found;
}

LogEntry Channel::version(const std::optional<std::string>& text) {
  const std::map<std::string, TagRecord::Tagged> all =
      text ? tags_end().last.value_or(TagRecord()).tags : std::map<std::string, TagRecord::Tagged>();
  if (text && all.contains(*text)) return tagged_entry(*text, tags().at(*text));
  const std::optional<LogEntry>& last = text ? log_end().last : log_end().sound();
  if (!last) fail_not_found("the channel {} has no version yet{}", name(), store().doubt());
  if (!text || is_called(*last, *text)) return *last;

  std::optional<uint64_t> number = number_of(*text);
  if (const int64_t given = text->starts_with('#') ? parse_integer(text->substr(1)).value_or(0) : 0;
      !number && given > 0 && static_cast<uint64_t>(given) <= log_end().number)
    number = given;
  if (!number) {
    std::vector<std::string> names;
    for (const auto& [tag, tagged] : all) names.push_back(tag);
    const bool is_entry = parse_integer(*text) > 0 && parse_integer(*text) <= static_cast<int64_t>(last->number);
    fail_not_found("the channel {} has no version or tag {}; its newest version is {}{}{}", name(), printable(*text),
                   printable(last->version), names.empty() ? "" : ", and its tags are " + printable(first_few(names)),
                   is_entry ? fmt::format(". Write #{} for the entry of that number", *text) : "");
  }
  const auto is_it = [&](const auto& item) { return item.second.entry == *number; };
  if (const uint64_t first = newest_prune().first; *number < first && std::ranges::none_of(all, is_it))
    fail_not_found("version {} of {} was pruned; it keeps those from {} on, and any that a tag names", printable(*text),
                   name(), printable(entry(first).version));
  if (!is_called(entry(*number), *text))
    fail_damaged("{} is damaged: its entry {} is not version {}", name(), *number, printable(*text));
  return entry(*number);
}

// A replica of an earlier release holds an id that has no time.
std::string Channel::entry_id_of(const LogEntry& entry) const {
  return fmt::format("{}/{}/{}{}", id(), entry.number, entry.hash,
                     entry.is_of_format_1 ? "" : fmt::format("/{}", entry.time));
}

std::optional<uint64_t> Channel::number_in(const std::string& entry_id) const {
  const std::vector<std::string_view> parts = split(entry_id, '/');
  const int64_t number = parts.size() >= 3 && parts[0] == id() ? parse_integer(parts[1]).value_or(0) : 0;
  return number > 0 ? std::optional<uint64_t>(number) : std::nullopt;
}

const LogEntry* Channel::find_entry(const std::string& entry_id) {
  const std::optional<uint64_t> number = number_in(entry_id);
  const LogEntry* found = nullptr;
  if (number) damage_in([&] { found = &entry(*number); });
  return found != nullptr && entry_id_of(*found) == entry_id ? found : nullptr;
}

// A cache or a mirror may lag behind a replica, and only a publisher may decide to go back. An entry that is younger
// than the replica's shows that a publisher has gone on from a restored backup.
void Channel::check_not_behind(const std::string& entry_id) {
  const std::optional<uint64_t> number = number_in(entry_id);
  if (!number || find_entry(entry_id) != nullptr || *number <= log_end().number) return;
  const std::vector<std::string_view> parts = split(entry_id, '/');
  const LogEntry newest = version({});
  if (parts.size() > 3 ? newest.time > parse_integer(parts[3]) : !newest.is_of_format_1) return;
  fail_conflict("{} ends at entry {}, and these weights are at its entry {}; it is a stale copy, or has lost versions",
                name(), newest.number, *number);
}

}  // namespace pt2kit
