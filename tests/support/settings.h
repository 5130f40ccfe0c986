#pragma once

#include <cstdlib>
#include <map>
#include "formats/support/machine.h"

namespace pt2kit::test {

// NOLINTBEGIN(concurrency-mt-unsafe): no other thread reads the environment meanwhile.
/// Sets environment variables for as long as it lives.
class Settings {
 public:
  explicit Settings(const std::map<const char*, std::string>& values) {
    for (const auto& [name, value] : values) {
      before_[name] = environment(name);
      setenv(name, value.c_str(), 1);
    }
  }
  Settings(const Settings&) = delete;
  Settings& operator=(const Settings&) = delete;
  ~Settings() {
    for (const auto& [name, value] : before_) {
      if (value) {
        setenv(name, value->c_str(), 1);
      } else {
        unsetenv(name);
      }
    }
  }

 private:
  std::map<const char*, std::optional<std::string>> before_;
};
// NOLINTEND(concurrency-mt-unsafe)

}  // namespace pt2kit::test
