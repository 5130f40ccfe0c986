#include <unistd.h>
#include <cstdio>
#include "cli/command.h"

namespace pt2 {
namespace {

class Pull final : public CommandFor<pt2kit::PullRequest> {
 public:
  void describe(Flags& flags) override {
    flags.describe("Make a replica of a channel, or bring one up to date",
                   "pt2 pull s3://models/policy replica --follow --exec 'kill -HUP $(cat server.pid)'");
  }

  Status run(const Context& context) override {
    if (context.json) request.options.exec_output = STDERR_FILENO;
    request.options.on_pull = [&](const pt2kit::PullReport& report) {
      request.report = report;
      print_warnings(report.warnings);
      if (context.json) {
        print_json(context.command, request.json());
      } else {
        print();
      }
      std::fflush(stdout);
    };
    request.options.on_outage = [](const pt2kit::Error& error) {
      print_warnings({fmt::format("{}; still trying", error.what())});
    };
    return CommandFor::run(context);
  }

 private:
  void print() const override {
    const pt2kit::PullReport& report = request.report;
    if (!report.changed()) return say("{} is at version {} already", request.replica.string(), report.version);
    say("{} is at version {}{}: read {} of {}", request.replica.string(), report.version,
        report.previous_version ? ", from " + *report.previous_version : "", bytes_text(report.bytes_read),
        report.way == "deltas" ? "deltas" : "whole weights");
  }

  Status status() const override { return request.report.exec_status.value_or(0) != 0 ? Status::no : Status::done; }
};

}  // namespace

template <>
std::unique_ptr<Command> make_command<pt2kit::PullRequest>() {
  return std::make_unique<Pull>();
}

}  // namespace pt2
