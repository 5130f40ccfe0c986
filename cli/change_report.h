#pragma once
#include <filesystem>
#include <string_view>
#include "pt2kit/changes.h"

namespace pt2 {

/// Prints what changed, each kind of cast with its largest error, and what was left alone.
void print_changes(const pt2kit::ChangeReport& report, std::string_view verb);

/// Prints the report of a command that wrote `output`. `wrote` replaces the words on its name and size.
void print_report(const pt2kit::ChangeReport& report, std::string_view verb, const std::filesystem::path& output,
                  const std::string& wrote = {});

}  // namespace pt2
