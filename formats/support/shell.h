#pragma once

#include <map>
#include <string>
#include "formats/support/job.h"

namespace pt2kit {

struct ShellCommand {
  std::string text;
  std::map<std::string, std::string> variables = {};  // Variables to add to the environment.
  /// The descriptor that takes the command's standard output, unless `output` is set.
  int descriptor = 1;
  std::string* output = nullptr;
};

/// Runs /bin/sh, and returns the status as a shell would give it. If the job is cancelled, the command is ended.
int run_shell(const ShellCommand& command, const Job& job);

}  // namespace pt2kit
