#pragma once

#include <fmt/core.h>
#include "pt2kit/inspect.h"

namespace pt2kit {

/// A time of a report as "2026-01-31 12:00:00".
inline std::string short_time(const std::string& time) { return time.substr(0, 10) + " " + time.substr(11, 8); }

/// Adds metadata to some remarks, and joins them.
inline std::string remarks_text(std::string text, const std::map<std::string, std::string>& meta) {
  for (const auto& [key, value] : meta) text += fmt::format("{}{}={}", text.empty() ? "" : ", ", key, value);
  return text;
}

/// A version's tags, what it reverts, and its metadata.
inline std::string remarks_text(const VersionInfo& version) {
  std::string text;
  for (const std::string& tag : version.tags) text += (text.empty() ? "@" : ", @") + tag;
  if (version.reverts) text += (text.empty() ? "reverts to " : ", reverts to ") + *version.reverts;
  return remarks_text(std::move(text), version.meta);
}

}  // namespace pt2kit
