#pragma once

#include <set>
#include "formats/support/pattern.h"

namespace pt2kit {

/// Applies `--rename` and `--rename-regex`, and remembers which rules have matched.
class Renamer {
 public:
  using Rules = std::vector<std::pair<std::string, std::string>>;

  Renamer(Rules prefixes, const Rules& patterns);

  std::string operator()(std::string name);
  /// The flags of the rules that no name has matched so far.
  std::vector<std::string> idle_rules() const;

 private:
  struct PatternRule {
    Pattern pattern;
    std::string replacement;
    bool is_idle = true;
  };

  Rules prefixes_;  // The longest prefix comes first.
  std::set<std::string> idle_prefixes_;
  std::vector<PatternRule> patterns_;
};

}  // namespace pt2kit
