#include "lib/commands/report_json.h"
#include "lib/commands/requests.h"

namespace pt2kit {

void PullRequest::declare(OptionSet& set) {
  set.text("CHANNEL", "", channel, "A folder or a URL, and perhaps @TAG", OptionSet::Times::required);
  set.text("DEST", "", replica, "The replica: new, or pulled from this channel before", OptionSet::Times::required);
  set.flag("--follow", follows, "Keep pulling, through any outage");
  set.flag("--in-place", options.in_place, "Change the replica's own files, which is faster");
  set.following(options);
}

void PullRequest::run(const Execution& execution) {
  if (follows) follow(channel, replica, options, execution);
  report = pull(channel, replica, options, execution);
}

Json PullRequest::json() const { return json_pull(report, replica); }

Json json_pull(const PullReport& report, const std::filesystem::path& replica) {
  return {{"output", replica.empty() ? Json() : Json(replica.string())},
          {"version", report.version},
          {"previous_version", json_text(report.previous_version)},
          {"changed", report.changed()},
          {"way", report.way},
          {"bytes_read", report.bytes_read},
          {"exec_status", report.exec_status ? Json(*report.exec_status) : Json()},
          {"warnings", report.warnings}};
}

void report_events(FollowOptions& options, const std::filesystem::path& replica,
                   const std::function<void(std::string_view, Json)>& take) {
  options.on_pull = [take, replica](const PullReport& report) { take("pulled", json_pull(report, replica)); };
  options.on_outage = [take](const Error& error) {
    take("failing", {{"error", {{"kind", name_of(error.kind())}, {"message", error.what()}}}});
  };
  options.on_recovery = [take] { take("recovered", Json::object()); };
}

}  // namespace pt2kit
