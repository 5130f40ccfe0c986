#include "formats/channel/arrival.h"

#include "formats/channel/snapshot.h"

namespace pt2kit {
namespace {

/// Finds which versions have all their files. It fails as damaged on a record that is there and cannot be read.
class Arrivals {
 public:
  Arrivals(Channel& channel, const std::string& own_entry_id) : channel_(channel), prune_(channel.newest_prune()) {
    const uint64_t number = channel.number_in(own_entry_id).value_or(0);
    if (number > 0 && (channel.find_entry(own_entry_id) != nullptr || entry_if_there(number) == nullptr)) own_ = number;
    first_absent_.clear();
  }

  uint64_t own() const { return own_; }
  const std::string& first_absent() const { return first_absent_; }

  bool is_whole(uint64_t number) {
    if (number == own_) return true;
    if (!has_weights(number, 0)) return false;
    const std::optional<StoredObject>& files = channel_.entry(number).files;
    return !files || has_files(*files);
  }

  /// The last whole entry before the newest, or 0.
  uint64_t last_whole_before(uint64_t newest) {
    const uint64_t oldest = own_ > 0 ? own_ : prune_.first;
    for (uint64_t number = newest - 1; number >= oldest && newest - number <= kLongestChain; --number) {
      if (is_whole(number)) return number;
    }
    return own_ < newest ? own_ : 0;
  }

  /// The entry to keep while a tag's entry is not whole, or 0. A tag that has moved back must not seem to have been
  /// obeyed, so the entry is always an older one.
  uint64_t last_whole_of_tag(const std::string& tag, uint64_t tagged) {
    if (own_ > 0) return own_ < tagged ? own_ : 0;
    const uint64_t last = channel_.tags_end().number;
    for (uint64_t move = last - 1; move > 0 && last - move <= kLongestChain; --move) {
      TagRecord earlier;
      if (damage_in([&] { earlier = channel_.read<TagRecord>(move); })) continue;
      if (!earlier.tags.contains(tag) || earlier.tags.at(tag).entry > tagged) return 0;
      if (is_whole(earlier.tags.at(tag).entry)) return earlier.tags.at(tag).entry;
    }
    return 0;
  }

 private:
  bool has(const std::string& key) {
    const auto [known, is_new] = files_.try_emplace(key);
    if (is_new) known->second = channel_.store().size_of(channel_.key_of(key)).has_value();
    if (!known->second && first_absent_.empty()) first_absent_ = channel_.name_of_file(key);
    return known->second;
  }

  const LogEntry* entry_if_there(uint64_t number) {
    if (damage_in([&] { channel_.entry(number); }) && !has(key_of_record<LogEntry>(number))) return nullptr;
    return &channel_.entry(number);
  }

  bool has_files(const StoredObject& manifest) {
    if (!has_object(manifest.name)) return false;
    const Snapshot snapshot = Snapshot::read(channel_, manifest);
    return std::ranges::all_of(snapshot.objects(),
                               [&](const Snapshot::Member* file) { return has_object(file->object); });
  }

  bool has_delta(const StoredObject& delta) {
    return has_object(delta.name) &&
           std::ranges::all_of(channel_.packed_deltas_of(delta),
                               [&](const StoredObject& part) { return has_object(part.name); });
  }

  bool has_object(const std::string& name) { return has(key_below(kObjectsFolder, name)); }

  bool has_weights(uint64_t number, uint64_t depth) {
    if (const auto known = weights_.find(number); known != weights_.end()) return known->second;
    const LogEntry* const entry = depth > 2 * kLongestChain ? nullptr : entry_if_there(number);
    if (entry == nullptr) return weights_[number] = false;
    if (number == own_) return true;
    const std::optional<StoredObject> snapshot = prune_.snapshot_of(*entry);
    return weights_[number] =
               (snapshot && has_files(*snapshot)) ||
               (entry->from > 0 && (!entry->delta || has_delta(*entry->delta)) && has_weights(entry->from, depth + 1));
  }

  Channel& channel_;
  PruneRecord prune_;
  uint64_t own_ = 0;
  std::string first_absent_;
  std::map<std::string, bool> files_;
  std::map<uint64_t, bool> weights_;
};

/// A store that denies what is absent gives the same answer for the end of a log as for a record that the reader may
/// not decrypt. But a log that has records also has a hint, so a hint that is denied shows the second case.
template <typename Kind>
void check_end_is_open(const Channel& channel, const LogEnd<Kind>& end) {
  if (end.number > 0 && channel.store().has_denied(channel.key_of(Kind::kHintKey)))
    fail_io("cannot tell whether {} has newer versions, since {} cannot be read{}", channel.name(), Kind::kHintKey,
            channel.store().doubt());
}

/// The entry to take in place of the one that a text names, or 0 if the reader is not early.
uint64_t entry_in_place_of(Channel& channel, const std::optional<std::string>& text, Arrivals& arrivals) {
  if (text && !channel.tags().contains(*text)) return 0;
  const uint64_t wanted = text ? channel.tags().at(*text).entry : channel.log_end().number;
  // What is still missing after this long is lost, and a pull that runs now and then must come to fail.
  constexpr Time kDay = 24L * 3600 * 1000;
  bool is_old = false;
  damage_in([&] { is_old = time_now() - channel.entry(wanted).time > kDay; });
  if (wanted == 0 || is_old || arrivals.is_whole(wanted)) return 0;
  return text ? arrivals.last_whole_of_tag(*text, wanted) : arrivals.last_whole_before(wanted);
}

}  // namespace

std::string delay_warning(const Delay& delay, const std::string& version) {
  return fmt::format("this is version {}: {}. A cache or a mirror may be behind; if not, run 'pt2 verify'",
                     printable(version), delay.cause);
}

std::optional<Delay> read_arrived_version(Channel& channel, const std::optional<std::string>& text,
                                          const std::function<std::string()>& own_entry_id,
                                          const std::function<void(const LogEntry&)>& attempt) {
  if (text) {
    check_end_is_open(channel, channel.tags_end());
  } else {
    check_end_is_open(channel, channel.log_end());
  }
  try {
    attempt(channel.version(text));
    return std::nullopt;
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::damaged) throw;
    std::optional<Delay> delay;
    damage_in([&] {
      Arrivals arrivals(channel, own_entry_id());
      const uint64_t number = entry_in_place_of(channel, text, arrivals);
      if (number == 0) return;
      if (number != arrivals.own()) attempt(channel.entry(number));
      delay = {
          fmt::format("the {} version of {} has not arrived whole, since {} is missing{}", text ? "tagged" : "newest",
                      channel.name(), arrivals.first_absent(), channel.store().doubt()),
          number == arrivals.own()};
    });
    if (!delay) throw;
    return delay;
  }
}

}  // namespace pt2kit
