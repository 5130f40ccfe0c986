#include "formats/channel/channel_writer.h"

#include <random>
#include <utility>
#include "formats/io/sha256.h"
#include "formats/support/fail.h"
#include "formats/support/text.h"

namespace pt2kit {
namespace {

std::string random_letters() {
  std::random_device random;
  return fmt::format("{:08x}{:08x}", random(), random());
}

std::string marker_for(const std::string& id) { return Record::text_of({{"channel", id}}); }

/// The identity in a record, or "" if the record cannot be read.
std::string identity_in(const StoreAddress& address, const std::string& key, uint64_t* number = nullptr) {
  const std::string full = key_below(address.key, key);
  std::string id;
  damage_in([&] {
    std::optional<std::string> text = address.store->read(full, kChannelRecordBytes);
    if (!text) return;
    const Record record = Record::parse(std::move(*text), address.store->name_of(full));
    reading_record(key, [&] {
      if (number != nullptr) *number = count_at(record.members, "number");
      id = to_text(record.members.at("channel"));
    });
  });
  return id;
}

/// Stores a marker of this format, which keeps an earlier release from pruning what a tag or a revert needs, and tests
/// the store's conditional writes.
void begin_writing(const Channel& channel) {
  const std::string marker = marker_for(channel.id());
  if (channel.marker() != marker) channel.store().put_durably(channel.key_of(kChannelMarkerKey), marker);
  channel.store().check_creates_once(channel.key_of(kChannelMarkerKey), marker);
}

/// A later record is found without its hint, so a hint that cannot be written is no failure.
template <typename Kind>
void try_to_write_hint(const Channel& channel, const std::string& text) {
  try {
    channel.store().put(channel.key_of(Kind::kHintKey), text);
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch)
  }
}

void record_name(const Channel& channel, const LogEntry& entry) {
  const auto text_for = [&](uint64_t use) {
    return channel.text_of({{"version", entry.version}, {"number", entry.number}, {"use", use}});
  };
  const std::string first = channel.key_of(name_key(entry.version));
  if (channel.store().create(first, text_for(1))) return;
  Channel::NameUse last;
  // If the record of the last use is damaged, the hint takes its place.
  if (damage_in([&] { last = channel.last_use_of(entry.version); })) return channel.store().put(first, text_for(1));
  if (last.entry >= entry.number) return;
  if (last.use > 0)
    channel.store().create(channel.key_of(name_key(entry.version, last.use + 1)), text_for(last.use + 1));
  channel.store().put(first, text_for(last.use + 1));
}

/// The last publisher may have been killed before it recorded its version's name. And the hint, which is about to be
/// replaced, may be the only copy of the last entry.
void complete_entry(const Channel& channel, const LogEntry& last) {
  bool has_name = false;
  damage_in([&] {
    const std::optional<Record> record = channel.read_record(name_key(last.version));
    has_name = record && member_or_null(record->members, "number") == last.number;
  });
  if (!has_name) record_name(channel, last);
  if (damage_in([&] { channel.read<LogEntry>(last.number); }))
    channel.store().put_durably(channel.key_of(key_of_record<LogEntry>(last.number)), last.text);
}

}  // namespace

// A publisher that won the race to begin the channel has written its marker before anything else.
void check_channel_can_begin(const StoreAddress& address) {
  std::vector<std::string> names;
  for (const Store::Item& item : address.store->list(address.key).value_or(std::vector<Store::Item>())) {
    if (!item.name.starts_with('.') && item.name != "lost+found/") names.push_back(item.name);
  }
  if (!names.empty() && !address.store->read(key_below(address.key, kChannelMarkerKey), kChannelRecordBytes))
    refuse("{} is not a channel, and holds other things: {}. A channel begins in a new or empty place", address.name(),
           printable(first_few(names)));
}

std::shared_ptr<Channel> make_channel(const StoreAddress& address, const std::shared_ptr<Transfers>& transfers) {
  check_channel_can_begin(address);
  std::string marker = marker_for(random_letters() + random_letters());
  if (address.store->create(key_below(address.key, kChannelMarkerKey), marker)) {
    auto made = std::make_shared<Channel>(address, std::move(marker), transfers);
    made->take_log_as_empty();
    return made;
  }
  auto channel = Channel::find(address, transfers);
  if (!channel) fail_io("{} cannot be read back{}", address.name(), address.store->doubt());
  return channel;
}

std::shared_ptr<Channel> find_channel_to_write(const StoreAddress& address,
                                               const std::shared_ptr<Transfers>& transfers) {
  address.store->check_writable();
  std::shared_ptr<Channel> channel;
  const std::optional<std::string> damage = damage_in([&] { channel = Channel::find(address, transfers); });
  if (channel && (channel->log_end().last || channel->log_end().number == 0)) return channel;
  uint64_t number = 0;
  const std::string id = identity_in(address, LogEntry::kHintKey, &number);
  if (!id.empty() && id == identity_in(address, key_of_record<LogEntry>(number))) {
    // The extra member tells `begin_writing` that this is not the stored marker.
    return std::make_shared<Channel>(address, Record::text_of({{"channel", id}, {"lost", true}}), transfers);
  }
  if (damage) fail_damaged("{}", *damage);
  return channel;
}

Batch::Batch(Channel* channel, Kind kind, uint64_t number)
    : channel_(channel), name_(fmt::format("{}{:010}-{}", kind == Kind::prune ? "p" : "", number, random_letters())) {
  if (!is_dry_run()) begin_writing(*channel);
}

Batch::~Batch() {
  if (!objects_.empty()) channel_->store().abandon(objects_);
}

std::optional<std::pair<Batch::Kind, uint64_t>> Batch::slot_of(const std::string& object) {
  const size_t start = object.starts_with('p') ? 1 : 0;
  const int64_t number = object.find('-') == start + 10 ? parse_integer(object.substr(start, 10)).value_or(0) : 0;
  if (number <= 0 || object.ends_with('/')) return std::nullopt;
  return std::pair(start == 1 ? Kind::prune : Kind::entry, static_cast<uint64_t>(number));
}

std::unique_ptr<OutputFile> Batch::begin(const std::string& object) const {
  if (is_dry_run()) return OutputFile::scratch(object);
  return channel_->store().begin(channel_->key_of(key_below(kObjectsFolder, object)));
}

void Batch::finish(const std::string& object, OutputFile& file) {
  if (is_dry_run()) return;
  bytes_written_ += file.file().size();
  channel_->store().finish(objects_.emplace_back(channel_->key_of(key_below(kObjectsFolder, object))), file);
}

void Batch::upload(const std::string& object, const Bytes& content) {
  bytes_written_ += content->size();
  channel_->store().upload(objects_.emplace_back(channel_->key_of(key_below(kObjectsFolder, object))), content);
}

StoredObject Batch::store(const std::string& object, const Bytes& content) {
  if (uploads_in_background()) {
    upload(object, content);
  } else if (!is_dry_run()) {
    const std::unique_ptr<OutputFile> file = begin(object);
    file->write_all(0, *content);
    finish(object, *file);
  }
  return {object, content->size(), sha256_of(*content)};
}

void Batch::hand_over() {
  wait_for_objects();
  objects_.clear();
}

void Batch::wait_for_objects() const {
  if (!is_dry_run()) channel_->store().wait_for_objects();
}

bool Batch::decide(const std::string& key, const std::string& text) {
  wait_for_objects();
  channel_->transfers().check_cancelled();
  // After an error the record may exist or may still arrive, so its objects must stay.
  std::vector<std::string> objects = std::exchange(objects_, {});
  if (channel_->store().create(channel_->key_of(key), text)) return true;
  objects_ = std::move(objects);
  return false;
}

bool Batch::commit(LogEntry& entry, std::vector<std::string>& warnings) {
  if (is_dry_run()) return true;
  if (const std::optional<LogEntry>& last = channel_->log_end().last) complete_entry(*channel_, *last);
  entry.text = channel_->text_of(entry.members());
  entry.hash = Record::parse(entry.text, channel_->name()).hash;
  if (!decide(key_of_record<LogEntry>(entry.number), entry.text)) return false;
  try {
    record_name(*channel_, entry);
    channel_->store().put(channel_->key_of(LogEntry::kHintKey), entry.text);
  } catch (const Error& error) {
    warnings.push_back(
        fmt::format("the version is published, and the next publish will finish its index: {}", error.what()));
  }
  return true;
}

bool Batch::commit(const PruneRecord& prune) {
  const std::string text = channel_->text_of(prune.members());
  if (!decide(key_of_record<PruneRecord>(prune.number), text)) return false;
  try_to_write_hint<PruneRecord>(*channel_, text);
  return true;
}

bool commit_tag(Channel& channel, const TagRecord& move) {
  begin_writing(channel);
  const std::string text = channel.text_of(move.members());
  channel.transfers().check_cancelled();
  if (!channel.store().create(channel.key_of(key_of_record<TagRecord>(move.number)), text)) return false;
  try_to_write_hint<TagRecord>(channel, text);
  return true;
}

void back_off(const std::string& channel, unsigned lost, const Job& job) {
  constexpr unsigned kMostLost = 100;
  if (lost >= kMostLost) fail_conflict("other writers changed {} first, {} times in a row", channel, lost);
  std::random_device random;
  job.pause(std::uniform_real_distribution(0.0, 0.02 * lost)(random));
}

}  // namespace pt2kit
