#pragma once

#include <map>
#include <string>
#include "formats/support/job.h"

namespace pt2kit {

struct ShellCommand {
  std::string text;
  std::map<std::string, std::string> variables = {};  // Added to the environment.
  /// Where its standard output goes: to `output` if that is set, or else to our descriptor of this number.
  int descriptor = 1;
  std::string* output = nullptr;
};

/// Runs /bin/sh, and returns the status as a shell would give it. If the job is cancelled, the command is ended.
int run_shell(const ShellCommand& command, const Job& job);

}  // namespace pt2kit
