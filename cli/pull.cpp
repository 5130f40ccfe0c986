#include <unistd.h>
#include <csignal>
#include <cstdio>
#include "cli/command.h"
#include "cli/progress.h"
#include "lib/commands/report_json.h"

namespace pt2 {
namespace {

class Pull final : public CommandFor<pt2kit::PullRequest> {
 public:
  void describe(Flags& flags) override {
    flags.describe("Make a replica of a channel, or bring one up to date",
                   "pt2 pull s3://models/policy@stable replica --follow --exec 'kill -HUP $(cat server.pid)'");
  }

  Status run(const Context& context) override {
    if (context.json) request.options.exec_output = STDERR_FILENO;
    if (!request.follows) return CommandFor::run(context);
    if (context.json) {
      report_events(request.options, request.replica, print_event);
    } else {
      log_as_text();
    }
    try {
      return CommandFor::run(context);
    } catch (const pt2kit::Error& error) {
      // SIGTERM is how a supervisor stops a service.
      if (error.kind() != pt2kit::ErrorKind::cancelled || caught_signal() != SIGTERM) throw;
    }
    if (context.json) {
      print_event("stopped", pt2kit::Json::object());
    } else {
      log_line(stdout, "stopped");
    }
    return Status::done;
  }

 private:
  static void print_event(std::string_view event, pt2kit::Json body) {
    clear_progress();
    std::fputs(pt2kit::event_text(event, std::move(body)).c_str(), stdout);
    std::fflush(stdout);
  }

  static void log_line(std::FILE* stream, std::string text) {
    std::ranges::replace(text, '\n', ' ');
    clear_progress();
    std::fputs(fmt::format("{} {}\n", pt2kit::event_time(), pt2kit::printable(text)).c_str(), stream);
    std::fflush(stream);
  }

  void log_as_text() {
    request.options.on_pull = [this](const pt2kit::PullReport& report) {
      for (const std::string& warning : report.warnings) log_line(stderr, "warning: " + warning);
      log_line(stdout, text_of(report) + (report.exec_status == 0 ? "; the command succeeded" : ""));
    };
    request.options.on_outage = [](const pt2kit::Error& error) {
      log_line(stderr, fmt::format("failing: {}; still trying", error.what()));
    };
    request.options.on_recovery = [] { log_line(stderr, "recovered"); };
  }

  std::string text_of(const pt2kit::PullReport& report) const {
    if (!report.changed()) return fmt::format("{} is at version {} already", request.replica.string(), report.version);
    return fmt::format("{} is at version {}{}: read {} of {}", request.replica.string(), report.version,
                       report.previous_version ? ", from " + *report.previous_version : "",
                       bytes_text(report.bytes_read), report.way == "deltas" ? "deltas" : "whole weights");
  }

  void print() const override { print_line(text_of(request.report)); }

  Status status() const override { return request.report.exec_status.value_or(0) != 0 ? Status::no : Status::done; }
};

}  // namespace

template <>
std::unique_ptr<Command> make_command<pt2kit::PullRequest>() {
  return std::make_unique<Pull>();
}

}  // namespace pt2
