#include "lib/match/renamer.h"

#include <algorithm>
#include "formats/support/limits.h"

namespace pt2kit {

Renamer::Renamer(Rules prefixes, const Rules& patterns) : prefixes_(std::move(prefixes)) {
  std::ranges::stable_sort(prefixes_, std::greater<>(), [](const auto& rule) { return rule.first.size(); });
  for (const auto& rule : prefixes_) idle_prefixes_.insert(rule.first);
  for (const auto& [pattern, replacement] : patterns) patterns_.push_back({{pattern, fail_usage}, replacement});
}

std::string Renamer::operator()(std::string name) {
  const auto prefix = std::ranges::find_if(prefixes_, [&](const auto& rule) { return name.starts_with(rule.first); });
  if (prefix != prefixes_.end()) {
    idle_prefixes_.erase(prefix->first);
    name.replace(0, prefix->first.size(), prefix->second);
  }
  for (PatternRule& rule : patterns_) {
    // Each rule may multiply the length.
    if (name.size() > limits::kNameBytes)
      fail_invalid("a tensor's name is longer than the limit of {} bytes", limits::kNameBytes);
    std::string replaced = rule.pattern.replace(name, rule.replacement);
    rule.is_idle &= replaced == name;
    name = std::move(replaced);
  }
  return name;
}

std::vector<std::string> Renamer::idle_rules() const {
  std::vector<std::string> flags;
  for (const std::string& prefix : idle_prefixes_) flags.push_back("--rename " + prefix);
  for (const PatternRule& rule : patterns_) {
    if (rule.is_idle) flags.push_back("--rename-regex " + rule.pattern.text());
  }
  return flags;
}

}  // namespace pt2kit
