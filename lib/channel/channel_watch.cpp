#include "lib/channel/channel_watch.h"

namespace pt2kit {

std::shared_ptr<Channel> ChannelWatch::last_channel(const std::shared_ptr<Transfers>& transfers) const {
  return marker_.empty() ? nullptr : std::make_shared<Channel>(find_address(location_, transfers), marker_, transfers);
}

std::optional<std::string> ChannelWatch::text_for(const std::string& at) const {
  // The ranks of one server agree on an entry, whichever tag they follow.
  if (version_ && !at.empty() && !at.starts_with('#'))
    fail_usage("name the version either after the channel or with --at");
  return at.empty() ? version_ : at;
}

std::shared_ptr<Channel> ChannelWatch::open(Operation& operation, const Path& given, const std::string& at,
                                            const std::function<std::string()>& own_entry_id) {
  // Every record names its channel, so a lookup fails if another channel has taken the place.
  if (std::shared_ptr<Channel> known = given == given_ ? last_channel(operation.transfers()) : nullptr) {
    try {
      known->look_ahead(text_for(at), {});
      known->version(text_for(at));
      return known;
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::damaged && error.kind() != ErrorKind::not_found) throw;
    }
  }
  const ChannelName named = open_channel(operation, given);
  given_ = given;
  location_ = named.location;
  marker_ = named.channel->marker();
  version_ = named.version;
  if (named.channel->store().is_remote())
    named.channel->look_ahead(text_for(at), named.channel->number_in(own_entry_id()));
  return named.channel;
}

std::optional<Delay> ChannelWatch::reach(Operation& operation, const Path& given, const std::string& at,
                                         const std::function<std::string()>& own_entry_id,
                                         const std::function<void(const Goal&)>& attempt) {
  // NFS says for up to a minute that a new file is absent.
  constexpr Time kLongestWait = 120L * 1000;
  const std::shared_ptr<Channel> channel = open(operation, given, at, own_entry_id);
  std::optional<Delay> delay = read_arrived_version(*channel, text_for(at), own_entry_id, [&](const LogEntry& entry) {
    // The follower has asked for its own entry's record before that existed, so a cache may still deny it.
    if (entry.from > 0 && entry.parent == last_reached_.hash) channel->remember(last_reached_);
    attempt({channel, entry});
    last_reached_ = entry;
    waiting_since_.reset();
  });
  if (!delay) return delay;
  if (!waiting_since_) waiting_since_ = time_now();
  if (time_now() - *waiting_since_ > kLongestWait)
    fail_damaged("{}. If no mirror is still copying it, publishing whole weights mends the channel", delay->cause);
  return delay;
}

}  // namespace pt2kit
