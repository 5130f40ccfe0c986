#pragma once

#include <string>
#include <vector>
#include "formats/support/fail.h"
#include "formats/tensor/dtype.h"
#include "formats/tensor/layout.h"
#include "lib/match/name_matcher.h"

namespace pt2kit {

struct NameAndShape {
  std::string name;
  Shape shape;
  DType dtype = DType::float32;
};

/// The names of some sources, as they are written there.
struct SourceNames {
  std::vector<NameAndShape> spare;   // Those that matched nothing.
  std::vector<std::string> settled;  // The names that matched a weight, and must go on matching it.
};

struct RenameSuggestion {
  std::vector<std::string> flags;    // Quoted for a shell.
  std::vector<std::string> covered;  // The wanted names that the flags would fill.
};

/// Finds the few renames that, after the matcher's own, turn spare names into names that the target wants.
RenameSuggestion suggest_renames(const NameMatcher& matcher, SourceNames source, std::vector<NameAndShape> wanted);
std::string shell_quoted(const std::string& word);

}  // namespace pt2kit
