#pragma once

#include "lib/options/option_set.h"

namespace CLI {  // NOLINT(readability-identifier-naming)
class App;
}

namespace pt2 {

/// Declares one command's arguments. This class hides CLI11, whose header is too slow to compile for every command.
class Flags final : public pt2kit::OptionSet {
 public:
  explicit Flags(CLI::App& app) : app_(app) {}

  void describe(const std::string& summary, const std::string& example);
  void flag(const std::string& name, bool& value, const std::string& help) override;
  void option(const std::string& name, const std::string& value_name, const std::string& help, Times times,
              Take take) override;

 private:
  std::string checked_text(const std::string& given) const override;

  CLI::App& app_;
};

}  // namespace pt2
