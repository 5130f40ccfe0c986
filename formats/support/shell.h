#pragma once

#include <map>
#include <optional>
#include <string>
#include "formats/support/job.h"

namespace pt2kit {

struct ShellCommand {
  std::string text;
  std::map<std::string, std::string> variables = {};  // Variables to add to the environment.
  /// The descriptor that takes the command's standard output, unless `output` is set.
  int descriptor = 1;
  std::string* output = nullptr;
  /// A command with a limit runs in a process group of its own, which is ended when the time is up.
  std::optional<double> most_seconds = {};
};

/// The status of a command whose time was up, as timeout(1) gives it.
constexpr int kTimedOutStatus = 124;

/// Runs /bin/sh, and returns the status as a shell would give it. If the job is cancelled, the command is ended.
int run_shell(const ShellCommand& command, const Job& job);

}  // namespace pt2kit
