
#include "formats/support/fail.h"
#include "lib/commands/report_json.h"
#include "lib/commands/requests.h"

namespace pt2kit {

void PublishRequest::declare(OptionSet& set) {
  set.text("CHANNEL", "", channel, "A folder, or s3://BUCKET/PREFIX", OptionSet::Times::required);
  declare_version(set);
  declare_publisher(set);
}

void PublishRequest::declare_version(OptionSet& set) {
  set.text("SOURCE", "", source, "An archive or a checkpoint with all the weights");
  set.list("--delta", "DELTA", deltas, "Publish the newest version with this applied");
  set.text("--revert", "VERSION", reverted, "Publish an old version again, with any --delta applied");
  set.text("--new-version", "TEXT", version.name, "Its name; by default the entry's number");
  set.text("--if-at", "VERSION", version.if_at, "Fail unless this version is the newest");
  set.meta(version.meta);
  set.flag("--snapshot", version.snapshot, "Store it whole; it may have other shapes or names");
  set.flag("--dry-run", version.dry_run, "Check everything, and publish nothing");
}

void PublishRequest::declare_publisher(OptionSet& set) {
  set.text("--dtype", "DTYPE", options.dtype, "Cast the floats of a first checkpoint");
  set.list("--include", "GLOB", options.include, "Also publish these files of the folder");
  set.text("--files", "FOLDER", options.files, "Take the config and the tokenizer from here");
  set.values(options);
  set.recipe(options);
  set.max_change(options.max_change);
  set.flag("--ignore-unknown", options.ignore_unknown, "Skip names that the channel lacks");
  set.name_rules(options.names);
  set.ties(options.names);
  set.model(options.model);
}

void PublishRequest::run(const Execution& execution) {
  options.keep_copy = false;
  Publisher publisher(channel, options);
  run_with(publisher, execution);
}

void PublishRequest::run_with(Publisher& publisher, const Execution& execution) {
  if (source.empty() == (deltas.empty() && reverted.empty()))
    fail_usage("give one of SOURCE, --delta DELTA and --revert VERSION, or the last two together");
  report = !source.empty()    ? publisher.publish(source, version, execution)
           : reverted.empty() ? publisher.publish_delta(deltas, version, execution)
                              : publisher.publish_delta_on(reverted, deltas, version, execution);
}

Json PublishRequest::json() const {
  Json body = {{"version", report.version},
               {"number", report.number},
               {"published", report.published},
               {"delta_bytes", report.delta_bytes},
               {"snapshot_bytes", report.snapshot_bytes},
               {"values_changed", report.values_changed}};
  body = json_joined(std::move(body), json_changes(report, {}));
  body.erase("output");
  return body;
}

}  // namespace pt2kit
