#include "lib/bindings/c_options.h"

#include <map>
#include <set>
#include "formats/support/fail.h"
#include "lib/options/option_set.h"

namespace pt2kit {
namespace {

/// Finds an option by its long name without the dashes, and a positional argument by its name in lower case.
class NamedOptions final : public OptionSet {
 public:
  void flag(const std::string& name, bool& value, const std::string& /*help*/) override {
    table_[key_of(name)] = [&value](const char* given) {
      if (given != nullptr) fail_usage("it is a switch, and takes no value");
      value = true;
    };
  }

  void option(const std::string& name, const std::string& /*value_name*/, const std::string& /*help*/, Times times,
              Take take) override {
    if (times == Times::required || times == Times::at_least_once) missing_.insert(key_of(name));
    table_[key_of(name)] = [take = std::move(take)](const char* given) {
      if (given == nullptr) fail_usage("it needs a value");
      take(given);
    };
  }

  void read(std::span<const pt2kit_option> options) {
    for (const pt2kit_option& option : options) {
      const std::string name = option.name != nullptr ? option.name : "";
      const auto known = table_.find(name);
      if (known == table_.end()) fail_usage("there is no option '{}' here", name);
      in_context("the option " + name, [&] { known->second(option.value); });
      missing_.erase(name);
    }
    if (!missing_.empty()) fail_usage("'{}' is required", *missing_.begin());
  }

 private:
  static std::string key_of(std::string name) {
    if (const size_t dashes = name.find("--"); dashes != std::string::npos) return name.substr(dashes + 2);
    for (char& letter : name) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
    return name;
  }

  std::string checked_text(const std::string& given) const override { return given; }

  std::map<std::string, std::function<void(const char*)>> table_;
  std::set<std::string> missing_;
};

}  // namespace

LoadOptions read_load_options(std::span<const pt2kit_option> options, Execution& execution) {
  LoadOptions load;
  bool skips_checks = false;
  NamedOptions known;
  known.load(load);
  known.shard(load.shard);
  known.threads(execution);
  known.flag("--no-verify", skips_checks, {});
  known.read(options);
  load.verify = !skips_checks;
  return load;
}

void read_options(std::span<const pt2kit_option> options, const std::function<void(OptionSet&)>& declare) {
  NamedOptions known;
  declare(known);
  known.read(options);
}

DeltaOptions read_delta_options(std::span<const pt2kit_option> options) {
  DeltaOptions delta;
  NamedOptions known;
  known.delta(delta);
  known.flag("--no-staging", delta.no_staging, {});
  known.read(options);
  return delta;
}

}  // namespace pt2kit
