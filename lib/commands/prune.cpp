#include "lib/commands/requests.h"

namespace pt2kit {

void PruneRequest::declare(OptionSet& set) {
  set.text("CHANNEL", "", channel, "A folder, or s3://BUCKET/PREFIX", OptionSet::Times::required);
  set.count("--keep", keep, 1, "The number of versions that stay readable", OptionSet::Times::required);
  set.duration("--grace", options.grace_seconds, "Delete only what was unneeded this long; by default 1h");
}

void PruneRequest::run(const Execution& execution) {
  options.keep = keep;
  report = prune(channel, options, execution);
}

Json PruneRequest::json() const {
  return {{"versions_kept", report.versions_kept},     {"versions_dropped", report.versions_dropped},
          {"oldest_version", report.oldest_version},   {"bytes_written", report.bytes_written},
          {"objects_deleted", report.objects_deleted}, {"bytes_deleted", report.bytes_deleted},
          {"bytes_waiting", report.bytes_waiting},     {"warnings", report.warnings}};
}

}  // namespace pt2kit
