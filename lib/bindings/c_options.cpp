#include "lib/bindings/c_options.h"

#include <map>
#include "formats/support/fail.h"
#include "lib/options/option_set.h"

namespace pt2kit {
namespace {

/// Options by their names without the dashes.
class NamedOptions final : public OptionSet {
 public:
  void flag(const std::string& name, bool& value, const std::string& /*help*/) override {
    table_[name.substr(2)] = [&value](const char* given) {
      if (given != nullptr) fail_usage("it is a switch, and takes no value");
      value = true;
    };
  }

  void option(const std::string& name, const std::string& /*value_name*/, const std::string& /*help*/, Times /*times*/,
              Take take) override {
    table_[name.substr(2)] = [take = std::move(take)](const char* given) {
      if (given == nullptr) fail_usage("it needs a value");
      take(given);
    };
  }

  void read(std::span<const pt2kit_option> options) const {
    for (const pt2kit_option& option : options) {
      const std::string name = option.name != nullptr ? option.name : "";
      const auto known = table_.find(name);
      if (known == table_.end()) fail_usage("there is no option '{}' here", name);
      in_context("the option " + name, [&] { known->second(option.value); });
    }
  }

 private:
  std::string checked_text(const std::string& given) const override { return given; }

  std::map<std::string, std::function<void(const char*)>> table_;
};

}  // namespace

LoadOptions read_load_options(std::span<const pt2kit_option> options, Execution& execution) {
  LoadOptions load;
  bool skips_checks = false;
  NamedOptions known;
  known.load(load);
  known.threads(execution);
  known.flag("--no-verify", skips_checks, {});
  known.read(options);
  load.verify = !skips_checks;
  return load;
}

DeltaOptions read_delta_options(std::span<const pt2kit_option> options) {
  DeltaOptions delta;
  NamedOptions known;
  known.delta(delta);
  known.read(options);
  return delta;
}

}  // namespace pt2kit
