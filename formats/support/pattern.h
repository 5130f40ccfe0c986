#pragma once

#include <memory>
#include <vector>
#include "formats/support/fail.h"

struct pcre2_real_code_8;  // NOLINT(readability-identifier-naming)

namespace pt2kit {

/// A regular expression in ECMAScript's syntax. A search that backtracks past a limit fails, so no search takes
/// exponential time. Threads may share a pattern.
class Pattern {
 public:
  /// `malformed` is the kind of the error for a text that is no regular expression.
  Pattern(std::string text, Failure malformed);

  const std::string& text() const { return text_; }
  bool matches_whole(std::string_view subject) const;
  bool occurs_in(std::string_view subject) const;
  /// The first match and then its groups, or nothing if there is no match.
  std::vector<std::string_view> groups_in(std::string_view subject) const;
  /// Replaces every match. In `replacement`, `$1` or `\1` is a group, `$&` the match, and `$$` a dollar.
  std::string replace(std::string_view subject, std::string_view replacement) const;

 private:
  class Search;

  std::string text_;
  std::shared_ptr<pcre2_real_code_8> code_;
};

}  // namespace pt2kit
