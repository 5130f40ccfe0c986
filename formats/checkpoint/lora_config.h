#pragma once

#include <optional>
#include <string>
#include <vector>
#include "formats/io/json.h"
#include "formats/support/pattern.h"

namespace pt2kit {

/// A setting that may differ by module. The first pattern that matches the end of the module's name wins.
class ModuleSetting {
 public:
  ModuleSetting(const Json& config, const char* key, const char* patterns_key);

  double of(const std::string& module) const;

 private:
  struct Exception {
    std::string text;
    /// Most patterns are plain names and need no regular expression. There may be a pattern for every module.
    std::optional<Pattern> expression;
    double value;

    bool matches(const std::string& module) const;
  };

  double usual_;
  std::vector<Exception> exceptions_;
};

/// Whether Python would take a key of PEFT's config for true.
bool is_set(const Json& config, std::string_view key);
/// Refuses by name each setting that is not known to keep `base + scale * B @ A` true. Returns the keys that we do not
/// know.
std::vector<std::string> check_lora_settings(const Json& config);

}  // namespace pt2kit
