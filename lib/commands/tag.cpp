#include "formats/support/fail.h"
#include "lib/commands/report_json.h"
#include "lib/commands/requests.h"

namespace pt2kit {

void TagRequest::declare(OptionSet& set) {
  set.text("CHANNEL", "", channel, "A folder, or s3://BUCKET/PREFIX", OptionSet::Times::required);
  set.text("TAG", "", name, "The tag, such as stable", OptionSet::Times::required);
  set.text("VERSION", "", options.version, "The version that it is to name");
  set.flag("--delete", deletes, "Delete the tag");
  set.text("--if-at", "VERSION", options.if_at, "Fail unless the tag names this version");
  set.meta(options.meta);
}

void TagRequest::run(const Execution& execution) {
  if (deletes != options.version.empty()) fail_usage("give either VERSION or --delete");
  report = tag(channel, name, options, execution);
}

Json TagRequest::json() const {
  return {{"tag", name},
          {"version", json_text(report.version)},
          {"number", report.version ? Json(report.number) : Json()},
          {"previous_version", json_text(report.previous_version)},
          {"changed", report.changed},
          {"warnings", report.warnings}};
}

}  // namespace pt2kit
