#include "lib/commands/report_json.h"
#include "lib/commands/requests.h"

namespace pt2kit {

void StatusRequest::declare(OptionSet& set) {
  set.text("CHANNEL", "", channel, "A folder, or s3://BUCKET/PREFIX", OptionSet::Times::required);
  set.list("--forget", "NAME", options.forget, "Remove the report of a replica that is gone");
}

void StatusRequest::run(const Execution& execution) { report = status(channel, options, execution); }

Json StatusRequest::json() const {
  Json replicas = Json::array();
  for (const ReplicaReport& replica : report.replicas) {
    replicas.push_back(json_object({{"name", replica.name},
                                    {"version", json_text(replica.version)},
                                    {"follows", json_text(replica.follows)},
                                    {"state", replica.state},
                                    {"error", json_text(replica.error)},
                                    {"last_contact", json_text(replica.last_contact)}}));
  }
  return json_object({{"passed", report.passed}, {"version", report.version}, {"replicas", std::move(replicas)}});
}

}  // namespace pt2kit
