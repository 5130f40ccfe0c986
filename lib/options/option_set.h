#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>
#include "pt2kit/benchmark.h"
#include "pt2kit/pull.h"

namespace pt2kit {

/// The options of a command or a call, and how their text becomes values. The command line and the C interface each
/// supply the words, so that an option has one name and one meaning in both.
class OptionSet {
 public:
  using Path = std::filesystem::path;
  using Pairs = std::vector<std::pair<std::string, std::string>>;
  /// Takes an option's value, and throws Error for a bad one.
  using Take = std::function<void(const std::string&)>;
  enum class Times : uint8_t { optional, required, any, at_least_once };

  OptionSet() = default;
  OptionSet(const OptionSet&) = delete;
  OptionSet& operator=(const OptionSet&) = delete;
  virtual ~OptionSet() = default;

  virtual void flag(const std::string& name, bool& value, const std::string& help) = 0;
  /// A name with no dash is a positional argument.
  virtual void option(const std::string& name, const std::string& value_name, const std::string& help, Times times,
                      Take take) = 0;

  template <typename Text>
  void text(const std::string& name, const std::string& value_name, Text& value, const std::string& help,
            Times times = Times::optional) {
    option(name, value_name, help, times, [this, &value](const std::string& given) { value = checked_text(given); });
  }
  template <typename Text>
  void list(const std::string& name, const std::string& value_name, std::vector<Text>& values, const std::string& help,
            Times times = Times::any) {
    option(name, value_name, help, times,
           [this, &values](const std::string& given) { values.emplace_back(checked_text(given)); });
  }
  /// Values of the form LEFT=RIGHT, split at the last of `separators`.
  void pairs(const std::string& name, const std::string& value_name, Pairs& values, const std::string& help,
             const char* separators = "=");
  void number(const std::string& name, std::optional<double>& value, const std::string& help);
  /// An option whose number may end in a percent sign.
  void percent(const std::string& name, std::optional<double>& value, const std::string& help);
  void count(const std::string& name, unsigned& value, unsigned least, const std::string& help,
             Times times = Times::optional);
  /// An option whose value is a duration such as "90s", "1.5h" or "1h30m". A bare number is seconds.
  void duration(const std::string& name, double& seconds, const std::string& help);

  // The next methods declare groups of options that several commands share.
  void model(std::string& name);
  void selection(std::vector<std::string>& only, std::vector<std::string>& exclude);
  void key(std::string& key);
  void name_rules(NameRules& rules);
  void ties(NameRules& rules);
  void allow(std::vector<std::string>& checks);
  /// Declares `--allow` and `--strict`.
  void checks(ValueRules& rules);
  /// Declares the flags of `checks`, and the flags for values that do not fit.
  void values(ValueRules& rules);
  void recipe(ValueRules& rules);
  void new_version(std::string& version);
  void shard(Shard& shard);
  void load(LoadOptions& options);
  void delta(DeltaOptions& options);
  void max_change(std::optional<double>& limit);
  void html(Path& page);
  void meta(std::map<std::string, std::string>& meta);
  /// Declares the flags that a replica and a live follower share.
  void following(FollowOptions& options);
  /// Declares the flags of the commands that run a model.
  void forward(LoadOptions& load_options, DeltaOptions& delta_options, ForwardOptions& options);
  void threads(Execution& execution);

 private:
  /// Fails for text that cannot have been meant as a value.
  virtual std::string checked_text(const std::string& given) const = 0;
};

/// Gives a delta the flags that `OptionSet::forward` takes once for it and the load.
void share_with_delta(const LoadOptions& load, DeltaOptions& delta);

/// Reads "4096", "64KB", "1.5GiB" or "2G". As in coreutils, a bare letter counts in 1024s.
uint64_t parse_size(const std::string& text);

}  // namespace pt2kit
