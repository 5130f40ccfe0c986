#include "lib/channel/replica.h"

namespace pt2kit {

PullReport pull(const Path& channel, const Path& replica, const PullOptions& options, const Execution& execution) {
  return with_error_kinds([&] {
    const FollowOptions once{options};
    Replica followed(replica, options, execution);
    return FollowLoop(channel, followed, once, false, execution).pull_once();
  });
}

void follow(const Path& channel, const Path& replica, const FollowOptions& options, const Execution& execution) {
  try {
    Replica followed(replica, options, execution);
    FollowLoop(channel, followed, options, true, execution).follow();
  } catch (const std::bad_alloc&) {
    throw current_error();
  }
}

}  // namespace pt2kit
