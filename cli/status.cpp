#include "cli/command.h"
#include "lib/text/history_text.h"

namespace pt2 {
namespace {

class FleetStatus final : public CommandFor<pt2kit::StatusRequest> {
 public:
  void describe(Flags& flags) override {
    flags.describe("Show what a channel's replicas have reported", "pt2 status s3://models/policy");
  }
  bool writes_files() const override { return !request.options.forget.empty(); }

 private:
  void print() const override {
    const pt2kit::StatusReport& report = request.report;
    const auto current = std::ranges::count(report.replicas, "current", &pt2kit::ReplicaReport::state);
    say("{} is at version {}: {} of {} current", pt2kit::shown_location(request.channel), report.version,
        count_text(static_cast<uint64_t>(current)), counted(report.replicas.size(), "replica"));
    if (report.replicas.empty()) return say("A replica is listed once it pulls with --report NAME.");
    Table table("lllll", {"replica", "state", "version", "follows", "last contact (UTC)"});
    for (const pt2kit::ReplicaReport& replica : report.replicas)
      table.add({replica.name, replica.state, replica.version.value_or("-"), replica.follows.value_or("the newest"),
                 replica.last_contact ? pt2kit::short_time(*replica.last_contact) : "-"});
    print_line();
    table.print();
    for (const pt2kit::ReplicaReport& replica : report.replicas) {
      if (replica.error) print_wrapped("failing    ", fmt::format("{}: {}", replica.name, *replica.error));
    }
  }

  Status status() const override { return request.report.passed ? Status::done : Status::no; }
};

}  // namespace

template <>
std::unique_ptr<Command> make_command<pt2kit::StatusRequest>() {
  return std::make_unique<FleetStatus>();
}

}  // namespace pt2
