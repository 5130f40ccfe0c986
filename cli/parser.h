#pragma once

#include <variant>

#include "cli/command.h"

namespace pt2 {

/// The command that the arguments name, with its flags read; or the status to exit with, after help.
std::variant<std::unique_ptr<Command>, Status> parse_arguments(int count, char** arguments, Context& context);

}  // namespace pt2
