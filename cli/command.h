#pragma once

#include <memory>

#include "cli/flags.h"
#include "cli/output.h"
#include "lib/commands/requests.h"
#include "pt2kit/execution.h"

namespace pt2 {

enum class Status : uint8_t { done = 0, no = 1, failed = 2 };

/// The settings that every command takes.
struct Context {
  char** arguments = nullptr;  // The arguments of the process.
  std::string command;
  bool json = false;
  pt2kit::Execution execution;
};

class Command {
 public:
  Command() = default;
  Command(const Command&) = delete;
  Command& operator=(const Command&) = delete;
  virtual ~Command() = default;

  virtual void declare(Flags& flags) = 0;
  virtual Status run(const Context& context) = 0;
  /// Whether a run that returned has changed files. Status 2 would wrongly say that nothing changed.
  virtual bool writes_files() const { return true; }
};

/// The signal that has asked the work to stop, or 0.
int caught_signal();

/// Prints a command's one JSON document.
void print_json(std::string_view command, pt2kit::Json body);

/// Runs a request, and prints its report as JSON or for people.
template <typename Request>
class CommandFor : public Command {
 public:
  void declare(Flags& flags) final {
    request.declare(flags);
    describe(flags);
  }

  Status run(const Context& context) override {
    request.run(context.execution);
    if constexpr (requires { request.report.warnings; }) print_warnings(request.report.warnings);
    if (context.json) {
      print_json(context.command, request.json());
    } else {
      print();
    }
    return status();
  }

 protected:
  virtual void describe(Flags& flags) = 0;
  virtual void print() const = 0;
  virtual Status status() const { return Status::done; }

  Request request;
};

/// A command that can print its report as Markdown too.
template <typename Request>
class SummaryCommand : public CommandFor<Request> {
 public:
  Status run(const Context& context) override {
    if (context.json && markdown) fail_usage("give --json or --markdown, not both");
    return CommandFor<Request>::run(context);
  }

 protected:
  void declare_markdown(Flags& flags) { flags.flag("--markdown", markdown, "Print Markdown, for a CI summary"); }

  bool markdown = false;
};

/// Makes the command that runs a request and prints its report. Each command's own file defines this for its request.
template <typename Request>
std::unique_ptr<Command> make_command();

}  // namespace pt2
