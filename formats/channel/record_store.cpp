#include "formats/channel/record_store.h"

#include "formats/io/sha256.h"
#include "formats/support/limits.h"
#include "formats/support/text.h"

namespace pt2kit {

RecordStore::RecordStore(StoreAddress address, std::string marker, std::shared_ptr<Transfers> transfers)
    : address_(std::move(address)), marker_(std::move(marker)), transfers_(std::move(transfers)) {
  const std::string file = name_of_file(kChannelMarkerKey);
  const Record record = Record::parse(marker_, file);
  id_ = reading_record(file, [&] { return to_text(record.members.at("channel")); });
  if (id_.size() != 32 || id_.find_first_not_of("0123456789abcdef") != std::string::npos)
    fail_damaged("{} is damaged: its identity is malformed", file);
}

std::optional<std::string> RecordStore::read_text(const std::string& key) const {
  return store().read(key_of(key), kChannelRecordBytes);
}

Record RecordStore::parse(const std::string& key, std::string text) const {
  Record record = Record::parse(std::move(text), name_of_file(key));
  if (member_or_null(record.members, "channel") != id_)
    fail_damaged("{} belongs to another channel", name_of_file(key));
  return record;
}

std::optional<Record> RecordStore::read_record(const std::string& key) const {
  std::optional<std::string> text = read_text(key);
  return text ? std::optional(parse(key, std::move(*text))) : std::nullopt;
}

Json RecordStore::read_document(const StoredObject& object) const {
  const Bytes bytes = open_object(object.name, object.size);
  const std::string text = bytes->read_all(limits::kPickleBytes);
  if (sha256_of(as_bytes(text)) != object.sha256)
    fail_damaged("{} is damaged: its bytes do not match their SHA-256", bytes->name());
  return parse_json(text, bytes->name());
}

std::vector<StoredObject> RecordStore::packed_deltas_of(const StoredObject& delta) const {
  if (delta.part_bytes == 0) return {delta};
  const Json document = read_document(delta);
  return reading_record(name_of_file(key_below(kObjectsFolder, delta.name)), [&] {
    std::vector<StoredObject> parts;
    for (const Json& json : to_array(document.at("parts"))) {
      if (std::optional<StoredObject> part = StoredObject::from(json)) parts.push_back(std::move(*part));
    }
    return parts;
  });
}

std::string RecordStore::text_of(Json members) const {
  members["channel"] = id_;
  std::string text = Record::text_of(members);
  if (text.size() > kChannelRecordBytes) refuse("a record of a channel takes at most {} bytes", kChannelRecordBytes);
  return text;
}

void RecordStore::fail_missing(const std::string& key) const {
  fail_damaged("{} is missing{}", name_of_file(key), store().doubt());
}

template <typename Kind>
Kind RecordStore::parse_numbered(uint64_t number, std::optional<std::string> text) const {
  const std::string key = key_of_record<Kind>(number);
  if (!text) fail_missing(key);
  const Record record = parse(key, std::move(*text));
  return reading_record(name_of_file(key), [&] {
    Kind found = Kind::read(record);
    if (found.number != number) fail_damaged("it holds number {}", found.number);
    return found;
  });
}

template <typename Kind>
Kind RecordStore::read(uint64_t number) const {
  return parse_numbered<Kind>(number, read_text(key_of_record<Kind>(number)));
}

uint64_t RecordStore::last_listed(const std::string& folder) const {
  int64_t last = 0;
  for (const Store::Item& item : store().list(key_of(folder)).value_or(std::vector<Store::Item>())) {
    if (item.name.size() == 15 && item.name.ends_with(".json"))
      last = std::max(last, parse_integer(item.name.substr(0, 10)).value_or(0));
  }
  return static_cast<uint64_t>(last);
}

// The search doubles its stride, so a hint may be far behind.
uint64_t RecordStore::probe_after(uint64_t known, const std::function<std::string(uint64_t)>& key_for,
                                  std::optional<std::string>& text) const {
  bool has_passed_end = false;
  for (uint64_t stride = 1; stride > 0; stride = has_passed_end ? stride / 2 : stride * 2) {
    std::optional<std::string> found = read_text(key_for(known + stride));
    // Some servers answer any path with a page.
    if (found && trimmed(*found).starts_with('<')) parse(key_for(known + stride), *found);
    has_passed_end |= !found;
    if (!found) continue;
    text = std::move(found);
    known += stride;
  }
  return known;
}

// A hint is not synced, so an unreadable hint is no fault. A hint of format 1 has only a number.
template <typename Kind>
LogEnd<Kind> RecordStore::hinted_end() const {
  constexpr uint64_t kLargestNumber = 9'999'999'999;
  LogEnd<Kind> end;
  damage_in([&] {
    const std::optional<Record> hint = read_record(Kind::kHintKey);
    if (!hint) return;
    reading_record(Kind::kHintKey, [&] {
      if (count_at(hint->members, "number") >= kLargestNumber) return;
      end.number = count_at(hint->members, "number");
      end.last = Kind::read(*hint);
    });
  });
  return end;
}

template <typename Kind>
LogEnd<Kind> RecordStore::find_end(LogEnd<Kind> end) const {
  if (end.number == 0) {
    // Most channels have no tags or prunes, and need no listing to show that.
    if (!std::is_same_v<Kind, LogEntry> && !read_text(key_of_record<Kind>(1))) return {};
    end.number = last_listed(Kind::kFolder);  // A search alone would take a lost record for the end.
  }
  std::optional<std::string> text;
  end.number = probe_after(end.number, key_of_record<Kind>, text);
  if (end.number == 0 || (!text && end.last)) return end;
  end.last.reset();
  end.damage = damage_in([&] { end.last = text ? parse_numbered<Kind>(end.number, text) : read<Kind>(end.number); });
  for (uint64_t back = 1; !end.last && back < std::min(end.number, kLongestChain); ++back)
    damage_in([&] { end.last = read<Kind>(end.number - back); });
  return end;
}

template LogEntry RecordStore::read(uint64_t) const;
template PruneRecord RecordStore::read(uint64_t) const;
template TagRecord RecordStore::read(uint64_t) const;
template LogEnd<LogEntry> RecordStore::hinted_end() const;
template LogEnd<LogEntry> RecordStore::find_end(LogEnd<LogEntry>) const;
template LogEnd<PruneRecord> RecordStore::hinted_end() const;
template LogEnd<PruneRecord> RecordStore::find_end(LogEnd<PruneRecord>) const;
template LogEnd<TagRecord> RecordStore::hinted_end() const;
template LogEnd<TagRecord> RecordStore::find_end(LogEnd<TagRecord>) const;

}  // namespace pt2kit
