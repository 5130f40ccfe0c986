#pragma once

#include <string>
#include <vector>

#include "formats/support/fail.h"
#include "formats/tensor/layout.h"

namespace pt2kit {

struct NameAndShape {
  std::string name;
  Shape shape;
};

struct RenameSuggestion {
  std::vector<std::string> flags;    // Quoted for a shell.
  std::vector<std::string> covered;  // The wanted names that the flags would fill.
};

/// Finds the few renames that turn names left over in a source into names that the archive wants.
RenameSuggestion suggest_renames(std::vector<NameAndShape> spare, std::vector<NameAndShape> wanted);

void advise_flags(const std::vector<std::string>& flags, Faults& faults);
std::string shell_quoted(const std::string& word);

}  // namespace pt2kit
