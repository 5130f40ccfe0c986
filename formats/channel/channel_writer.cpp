#include "formats/channel/channel_writer.h"

#include <random>
#include <utility>
#include "formats/support/fail.h"
#include "formats/support/text.h"

namespace pt2kit {
namespace {

std::string random_letters() {
  std::random_device random;
  return fmt::format("{:08x}{:08x}", random(), random());
}

/// A publisher that won the race to begin the channel has written its marker before anything else.
void check_empty(const StoreAddress& address) {
  std::vector<std::string> names;
  for (const Store::Item& item : address.store->list(address.key).value_or(std::vector<Store::Item>())) {
    if (!item.name.starts_with('.') && item.name != "lost+found/") names.push_back(item.name);
  }
  if (!names.empty() && !address.store->read(key_below(address.key, kChannelMarkerKey), kChannelRecordBytes))
    refuse("{} is not a channel, and holds other things: {}. A channel begins in a new or empty place", address.name(),
           printable(first_few(names)));
}

}  // namespace

std::shared_ptr<Channel> make_channel(const StoreAddress& address, const std::shared_ptr<Transfers>& transfers) {
  if (auto channel = Channel::find(address, transfers)) return channel;
  check_empty(address);
  address.store->create(key_below(address.key, kChannelMarkerKey),
                        Record::text_of({{"channel", random_letters() + random_letters()}}));
  auto channel = Channel::find(address, transfers);
  if (!channel) fail_io("{} cannot be read back{}", address.name(), address.store->doubt());
  return channel;
}

Batch::Batch(Channel& channel, Kind kind, uint64_t number)
    : channel_(channel), name_(fmt::format("{}{:010}-{}", kind == Kind::prune ? "p" : "", number, random_letters())) {
  channel.store().check_creates_once(channel.key_of(kChannelMarkerKey), channel.marker());
}

Batch::~Batch() {
  try {
    for (const std::string& key : objects_) channel_.store().remove(key);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): a prune removes them.
  }
}

std::optional<std::pair<Batch::Kind, uint64_t>> Batch::slot_of(const std::string& object) {
  const size_t start = object.starts_with('p') ? 1 : 0;
  const int64_t number = object.find('-') == start + 10 ? parse_integer(object.substr(start, 10)).value_or(0) : 0;
  if (number <= 0 || object.ends_with('/')) return std::nullopt;
  return std::pair(start == 1 ? Kind::prune : Kind::entry, static_cast<uint64_t>(number));
}

std::unique_ptr<OutputFile> Batch::begin(const std::string& object) const {
  return channel_.store().begin(channel_.key_of(key_below(kObjectsFolder, object)));
}

void Batch::finish(const std::string& object, OutputFile& file) {
  bytes_written_ += file.file().size();
  channel_.store().finish(objects_.emplace_back(channel_.key_of(key_below(kObjectsFolder, object))), file);
}

std::string Batch::text_of(Json members) const {
  members["channel"] = channel_.id();
  return Record::text_of(members);
}

std::string Batch::name_record(const LogEntry& entry) const {
  return text_of({{"version", entry.version}, {"number", entry.number}});
}

bool Batch::decide(const std::string& key, const std::string& text) {
  channel_.transfers().check_cancelled();
  // After an error the record may exist or may still arrive, so its objects must stay.
  std::vector<std::string> objects = std::exchange(objects_, {});
  if (channel_.store().create(channel_.key_of(key), text)) return true;
  objects_ = std::move(objects);
  return false;
}

bool Batch::commit(LogEntry& entry, std::vector<std::string>& warnings) {
  Store& store = channel_.store();
  // The last publisher may have been killed before it wrote its version's name record.
  if (const auto& last = channel_.newest(); last && !channel_.read_record(name_key(last->version)))
    store.create(channel_.key_of(name_key(last->version)), name_record(*last));
  const std::string text = text_of(entry.members());
  entry.hash = Record::parse(text, channel_.name()).hash;
  if (!decide(entry_key(entry.number), text)) return false;
  try {
    store.create(channel_.key_of(name_key(entry.version)), name_record(entry));
    store.put(channel_.key_of(kHintKey), text_of({{"number", entry.number}}));
  } catch (const Error& error) {
    warnings.push_back(
        fmt::format("the version is published, and the next publish will finish its index: {}", error.what()));
  }
  return true;
}

bool Batch::commit(const PruneRecord& prune) { return decide(prune_key(prune.number), text_of(prune.members())); }

void back_off(const std::string& channel, unsigned lost, const Job& job) {
  constexpr unsigned kMostLost = 100;
  if (lost >= kMostLost) fail_conflict("other writers changed {} first, {} times in a row", channel, lost);
  std::random_device random;
  job.pause(std::uniform_real_distribution(0.0, 0.02 * lost)(random));
}

}  // namespace pt2kit
