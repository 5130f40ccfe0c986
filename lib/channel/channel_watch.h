#pragma once

#include "formats/channel/arrival.h"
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
  /// Calls `attempt` with that version, or with the version `at`, as `read_arrived_version` does. A follower that has
  /// waited long for a version to arrive fails as damaged.
  std::optional<Delay> reach(Operation& operation, const Path& given, const std::string& at,
                             const std::function<std::string()>& own_entry_id,
                             const std::function<void(const Goal&)>& attempt);

  /// The channel that was found last, or null if none was.
  std::shared_ptr<Channel> last_channel(const std::shared_ptr<Transfers>& transfers) const;
  /// The version or the tag that follows that channel's name.
  const std::optional<std::string>& version() const { return version_; }

 private:
  std::optional<std::string> text_for(const std::string& at) const;
  std::shared_ptr<Channel> open(Operation& operation, const Path& given, const std::string& at,
                                const std::function<std::string()>& own_entry_id);

  Path given_;
  std::string location_;
  std::string marker_;
  std::optional<std::string> version_;
  LogEntry last_reached_;
  std::optional<Time> waiting_since_;
};

}  // namespace pt2kit
