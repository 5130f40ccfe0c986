#include "lib/channel/channel_watch.h"

namespace pt2kit {

std::shared_ptr<Channel> ChannelWatch::last_channel(const std::shared_ptr<Transfers>& transfers) const {
  return marker_.empty() ? nullptr : std::make_shared<Channel>(find_address(location_, transfers), marker_, transfers);
}

Goal ChannelWatch::find(Operation& operation, const Path& given, const std::string& at) {
  // Every record names its channel, so a lookup fails if another channel has taken the place.
  if (const std::shared_ptr<Channel> known = given == given_ ? last_channel(operation.transfers()) : nullptr) {
    try {
      return {known, entry_named({known, version_}, at)};
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::damaged && error.kind() != ErrorKind::not_found) throw;
    }
  }
  const ChannelName named = open_channel(operation, given);
  given_ = given;
  location_ = named.location;
  marker_ = named.channel->marker();
  version_ = named.version;
  return {named.channel, entry_named(named, at)};
}

}  // namespace pt2kit
