#include <algorithm>
#include <regex>

#include "formats/support/limits.h"
#include "lib/match/name_matcher.h"

namespace pt2kit {

struct Renamer::Pattern {
  std::regex expression;
  std::string replacement;
  std::string text;
  mutable bool is_idle = true;
};

Renamer::Renamer(Rules prefixes, const Rules& patterns) : prefixes_(std::move(prefixes)) {
  std::ranges::stable_sort(prefixes_, std::greater<>(), [](const auto& rule) { return rule.first.size(); });
  for (const auto& rule : prefixes_) idle_prefixes_.insert(rule.first);
  for (auto [pattern, replacement] : patterns) {
    if (pattern.size() > limits::kNameBytes)
      fail_invalid("a pattern is longer than the limit of {} bytes", limits::kNameBytes);
    // Python spells a group as \1, and ECMAScript as $1.
    for (size_t i = 0; i + 1 < replacement.size(); ++i) {
      if (replacement[i] == '\\' && std::isdigit(static_cast<unsigned char>(replacement[i + 1])) != 0)
        replacement[i] = '$';
    }
    try {
      patterns_.push_back({std::regex(pattern), replacement, pattern});
    } catch (const std::regex_error& error) {
      fail_usage("'{}' is not a regular expression: {}", printable(pattern), error.what());
    }
  }
}

Renamer::~Renamer() = default;

std::string Renamer::operator()(std::string name) const {
  const auto rule = std::ranges::find_if(prefixes_, [&](const auto& prefix) { return name.starts_with(prefix.first); });
  if (rule != prefixes_.end()) {
    idle_prefixes_.erase(rule->first);
    name.replace(0, rule->first.size(), rule->second);
  }
  for (const Pattern& pattern : patterns_) {
    // std::regex recurses once for each character.
    if (name.size() > limits::kNameBytes)
      fail_invalid("a tensor's name is longer than the limit of {} bytes", limits::kNameBytes);
    std::string replaced = std::regex_replace(name, pattern.expression, pattern.replacement);
    pattern.is_idle &= replaced == name;
    name = std::move(replaced);
  }
  return name;
}

std::vector<std::string> Renamer::idle_rules() const {
  std::vector<std::string> flags;
  for (const std::string& prefix : idle_prefixes_) flags.push_back("--rename " + prefix);
  for (const Pattern& pattern : patterns_) {
    if (pattern.is_idle) flags.push_back("--rename-regex " + pattern.text);
  }
  return flags;
}

}  // namespace pt2kit
