#include "formats/channel/channel.h"

#include "formats/support/fail.h"
#include "formats/support/text.h"

namespace pt2kit {
namespace {

/// Finds the last of some records that are numbered with no gaps, from `known` on. The search doubles its stride, so a
/// hint may be far behind.
template <typename Find>
auto last_record(uint64_t known, const Find& find) {
  decltype(find(known)) last;
  bool has_passed_end = false;
  for (uint64_t stride = 1; stride > 0; stride = has_passed_end ? stride / 2 : stride * 2) {
    auto found = find(known + stride);
    has_passed_end |= !found;
    if (!found) continue;
    last = std::move(found);
    known += stride;
  }
  return last;
}

/// A record with a sound checksum and the wrong members is damaged all the same.
template <typename Work>
auto reading_record(const std::string& name, const Work& work) {
  try {
    return reading_json(name + " is damaged", work);
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::invalid) throw;
    fail_damaged("{}", error.what());
  }
}

}  // namespace

std::shared_ptr<Channel> Channel::find(const StoreAddress& address, const std::shared_ptr<Transfers>& transfers) {
  std::optional<std::string> marker =
      address.store->read(key_below(address.key, kChannelMarkerKey), kChannelRecordBytes);
  // Some servers answer any path with a page.
  if (!marker || trimmed(*marker).starts_with('<')) return nullptr;
  return std::make_shared<Channel>(address, std::move(*marker), transfers);
}

Channel::Channel(StoreAddress address, std::string marker, std::shared_ptr<Transfers> transfers)
    : address_(std::move(address)), marker_(std::move(marker)), transfers_(std::move(transfers)) {
  const std::string file = store().name_of(key_of(kChannelMarkerKey));
  const Record record = Record::parse(marker_, file);
  id_ = reading_record(file, [&] { return to_text(record.members.at("channel")); });
  if (id_.size() != 32 || id_.find_first_not_of("0123456789abcdef") != std::string::npos)
    fail_damaged("{} is damaged: its identity is malformed", file);
}

std::optional<Record> Channel::read_record(const std::string& key) const {
  const std::optional<std::string> text = store().read(key_of(key), kChannelRecordBytes);
  if (!text) return std::nullopt;
  Record record = Record::parse(*text, store().name_of(key_of(key)));
  if (member_or_null(record.members, "channel") != id_)
    fail_damaged("{} belongs to another channel", store().name_of(key_of(key)));
  return record;
}

template <typename Kind>
std::optional<Kind> Channel::find_numbered(const std::string& key, uint64_t number) const {
  const std::optional<Record> record = read_record(key);
  if (!record) return std::nullopt;
  return reading_record(store().name_of(key_of(key)), [&] {
    Kind found = Kind::from(*record);
    if (found.number != number) fail_damaged("it holds number {}", found.number);
    return found;
  });
}

void Channel::fail_missing(const std::string& key) const {
  fail_damaged("{} is missing{}", store().name_of(key_of(key)), store().doubt());
}

LogEntry Channel::entry(uint64_t number) const {
  if (newest_ && newest_->number == number) return *newest_;
  auto found = find_numbered<LogEntry>(entry_key(number), number);
  if (!found) fail_missing(entry_key(number));
  return std::move(*found);
}

PruneRecord Channel::prune(uint64_t number) const {
  auto found = number == 0 ? PruneRecord() : find_numbered<PruneRecord>(prune_key(number), number);
  if (!found) fail_missing(prune_key(number));
  return std::move(*found);
}

uint64_t Channel::last_listed(const std::string& folder) const {
  int64_t last = 0;
  for (const Store::Item& item : store().list(key_of(folder)).value_or(std::vector<Store::Item>())) {
    if (item.name.size() == 15 && item.name.ends_with(".json"))
      last = std::max(last, parse_integer(item.name.substr(0, 10)).value_or(0));
  }
  return static_cast<uint64_t>(last);
}

// The hint is not synced, so an unreadable hint is no fault. Without the hint, a search would take a lost entry for the
// end of the log.
uint64_t Channel::hinted_number() const {
  try {
    if (const std::optional<Record> hint = read_record(kHintKey))
      return reading_record(kHintKey, [&] { return count_at(hint->members, "number"); });
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::damaged && error.kind() != ErrorKind::invalid) throw;
  }
  return last_listed("log");
}

void Channel::check_no_gap() {
  entries(version({}).number, last_listed("log"));
  for (uint64_t number = last_listed("prunes"); number > 0; --number) prune(number);
}

const std::optional<LogEntry>& Channel::newest() {
  if (knows_newest_) return newest_;
  const uint64_t hinted = hinted_number();
  newest_ = last_record(hinted, [&](uint64_t number) { return find_numbered<LogEntry>(entry_key(number), number); });
  if (!newest_ && hinted > 0) newest_ = entry(hinted);
  knows_newest_ = true;
  return newest_;
}

const PruneRecord& Channel::newest_prune() {
  if (!newest_prune_)
    newest_prune_ = last_record(0, [&](uint64_t number) {
                      return find_numbered<PruneRecord>(prune_key(number), number);
                    }).value_or(PruneRecord());
  return *newest_prune_;
}

// Only the newest version may still lack its name's record.
std::optional<uint64_t> Channel::number_of(const std::string& version) {
  if (const std::optional<LogEntry>& last = newest(); last && last->version == version) return last->number;
  const std::optional<Record> record = read_record(name_key(version));
  if (!record) return std::nullopt;
  return reading_record(store().name_of(key_of(name_key(version))), [&] {
    if (record->members.at("version") != version) fail_damaged("it names another version");
    return count_at(record->members, "number");
  });
}

LogEntry Channel::version(const std::optional<std::string>& text) {
  const std::optional<LogEntry>& last = newest();
  if (!last) fail_not_found("the channel {} has no version yet{}", name(), store().doubt());
  if (!text || text == last->version) return *last;
  const std::optional<uint64_t> number = number_of(*text);
  if (!number)
    fail_not_found("the channel {} has no version {}; its newest is {}", name(), printable(*text),
                   printable(last->version));
  if (const uint64_t first = newest_prune().first; *number < first)
    fail_not_found("version {} of {} was pruned; the oldest that it keeps is {}", printable(*text), name(),
                   printable(entry(first).version));
  LogEntry found = entry(*number);
  if (found.version != text)
    fail_damaged("{} is damaged: its entry {} is not version {}", name(), *number, printable(*text));
  return found;
}

std::vector<LogEntry> Channel::entries(uint64_t first, uint64_t last) const {
  std::vector<LogEntry> all;
  // A record may name any number, so the list grows only as entries are found.
  for (uint64_t next = first; next <= last; next = first + all.size()) {
    const size_t known = all.size();
    all.resize(known + std::min(last - next + 1, kLongestChain));
    transfers_->for_each(all.size() - known, [&](size_t i) { all[known + i] = entry(next + i); });
  }
  for (size_t i = 1; i < all.size(); ++i) {
    if (all[i].parent != all[i - 1].hash)
      fail_damaged("{} does not follow the entry before it, so one of them is from another history",
                   store().name_of(key_of(entry_key(all[i].number))));
  }
  return all;
}

// A prune may have given up the entry since it was read. The entry's objects then stay for the grace period.
uint64_t Channel::base_of(const LogEntry& entry) {
  while (newest_prune().first > entry.number) newest_prune_ = prune(newest_prune().number - 1);
  return std::max(entry.snapshot_at, newest_prune().first);
}

std::optional<StoredObject> Channel::snapshot_of(const LogEntry& entry) {
  if (entry.snapshot || newest_prune().first != entry.number) return entry.snapshot;
  if (newest_prune().first_hash != entry.hash)
    fail_damaged("{} is from another history", store().name_of(key_of(prune_key(newest_prune().number))));
  return newest_prune().snapshot;
}

Bytes Channel::open_object(const std::string& name, uint64_t size) const {
  const std::string key = key_below(kObjectsFolder, name);
  Bytes bytes = store().open(key_of(key), size);
  if (!bytes) fail_missing(key);
  if (bytes->size() != size)
    fail_damaged("{} is cut off or damaged: it has {} bytes, and should have {}", bytes->name(), bytes->size(), size);
  return bytes;
}

std::string Channel::entry_id_of(const LogEntry& entry) const {
  return fmt::format("{}/{}/{}", id_, entry.number, entry.hash);
}

std::optional<uint64_t> Channel::number_in(const std::string& entry_id) const {
  const std::vector<std::string_view> parts = split(entry_id, '/');
  const int64_t number = parts.size() == 3 && parts[0] == id_ ? parse_integer(parts[1]).value_or(0) : 0;
  return number > 0 ? std::optional<uint64_t>(number) : std::nullopt;
}

}  // namespace pt2kit
