#pragma once

#include "lib/open/location.h"

namespace pt2kit {

/// The version that a follower is to reach.
struct Goal {
  std::shared_ptr<Channel> channel;
  LogEntry entry;
};

/// Looks up the version that a text such as CHANNEL@TAG names, time after time. It remembers how the text was read and
/// which channel that is, so a later look takes two requests, or three for a tag.
class ChannelWatch {
 public:
  Goal find(Operation& operation, const Path& given, const std::string& at);

  /// The channel that was found last, or null if none was.
  std::shared_ptr<Channel> last_channel(const std::shared_ptr<Transfers>& transfers) const;
  /// The version or the tag that follows that channel's name.
  const std::optional<std::string>& version() const { return version_; }

 private:
  Path given_;
  std::string location_;
  std::string marker_;
  std::optional<std::string> version_;
};

}  // namespace pt2kit
