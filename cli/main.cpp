

#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <exception>
#include <new>

#include "cli/output.h"
#include "cli/parser.h"
#include "cli/progress.h"
#include "lib/commands/report_json.h"

namespace pt2 {
namespace {

std::atomic<bool> cancelled = false;
std::atomic<int> last_signal = 0;

/// The first signal asks the work to stop and clean up. A second one ends the process at once.
void catch_signals() {
  struct sigaction action{};
  action.sa_handler = [](int signal) {
    last_signal = signal;
    cancelled = true;
  };
  action.sa_flags = static_cast<int>(SA_RESETHAND | SA_RESTART);
  for (const int signal : {SIGINT, SIGTERM, SIGHUP}) {
    struct sigaction old{};
    sigaction(signal, nullptr, &old);
    // An ignored signal stays ignored, as nohup expects.
    if (old.sa_handler != SIG_IGN) sigaction(signal, &action, nullptr);
  }
  std::signal(SIGXFSZ, SIG_IGN);  // A file size limit then gives an error, as a full disk does.
  std::signal(SIGPIPE, SIG_DFL);  // A closed pipe ends us quietly, even if the parent ignores it.
}

/// Reports the exception that is being handled.
void report_failure(const Context& context) {
  const auto report = [&](const pt2kit::Error& error) {
    print_error(error);
    if (!context.json) return;
    const pt2kit::Json fields = {
        {"kind", name_of(error.kind())}, {"message", error.what()}, {"faults", error.faults()}};
    print_json(context.command, {{"error", fields}});
    std::fflush(stdout);
  };
  try {
    try {
      throw;
    } catch (const pt2kit::Error& error) {
      report(error);
    } catch (const std::bad_alloc&) {
      report({pt2kit::ErrorKind::out_of_memory, "out of memory"});
    } catch (const std::exception& error) {
      report(pt2kit::Error(pt2kit::ErrorKind::invalid, error.what()));
    }
  } catch (const std::exception&) {
    std::fputs("pt2: error: out of memory\n", stderr);
  }
}

Status run(int count, char** arguments, Context& context) {
  auto parsed = parse_arguments(count, arguments, context);
  if (const auto* status = std::get_if<Status>(&parsed)) return *status;
  Command& command = *std::get<std::unique_ptr<Command>>(parsed);
  context.execution.cancel = &cancelled;
  context.execution.on_progress = progress_reporter();
  const Status status = command.run(context);
  if (std::fflush(stdout) == 0 && std::ferror(stdout) == 0) return status;
  print_error({pt2kit::ErrorKind::io, "cannot write the report to standard output"});
  return command.writes_files() ? status : Status::failed;
}

}  // namespace

int caught_signal() { return last_signal; }

void print_json(std::string_view command, pt2kit::Json body) {
  const std::string text = pt2kit::document_text(command, std::move(body));
  clear_progress();
  std::fwrite(text.data(), 1, text.size(), stdout);
}

}  // namespace pt2

int main(int count, char** arguments) {
  pt2::catch_signals();
  pt2::Context context{.arguments = arguments};
  try {
    return static_cast<int>(pt2::run(count, arguments, context));
  } catch (const std::exception&) {
    pt2::report_failure(context);
  }
  // Dying by the signal tells a calling script to stop too.
  if (pt2::last_signal != 0) std::raise(pt2::last_signal);
  return static_cast<int>(pt2::Status::failed);
}
