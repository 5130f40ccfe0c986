#include "lib/commands/requests.h"

namespace pt2kit {

void PullRequest::declare(OptionSet& set) {
  set.text("CHANNEL", "", channel, "A folder, or an s3://, http:// or https:// URL", OptionSet::Times::required);
  set.text("DEST", "", replica, "The replica: new, or pulled from this channel before", OptionSet::Times::required);
  set.text("--at", "VERSION", options.at, "This version instead of the newest");
  set.flag("--follow", follows, "Keep pulling, through any outage");
  set.duration("--interval", options.interval_seconds, "How often --follow looks; by default 1s");
  set.text("--exec", "COMMAND", options.exec, "Run after each change, with PT2_VERSION and PT2_DEST set");
}

void PullRequest::run(const Execution& execution) {
  if (follows) follow(channel, replica, options, execution);
  report = pull(channel, replica, options, execution);
}

Json PullRequest::json() const {
  return {{"output", replica.string()},
          {"version", report.version},
          {"previous_version", report.previous_version ? Json(*report.previous_version) : Json()},
          {"changed", report.changed()},
          {"way", report.way},
          {"bytes_read", report.bytes_read},
          {"exec_status", report.exec_status ? Json(*report.exec_status) : Json()},
          {"warnings", report.warnings}};
}

}  // namespace pt2kit
