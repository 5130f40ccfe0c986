#pragma once

#include <set>

#include "formats/pt2/archive.h"
#include "pt2kit/verify.h"

namespace pt2kit {

/// What compiled code may need of a machine.
struct Host {
  std::string machine;
  std::string cpu_features;
  /// The versions of symbols that each of the system's libraries has.
  std::map<std::string, std::set<std::string>> library_versions;
  /// Of the GPU that would run the code. It fails if there is none.
  std::function<int()> gpu_capability;
};

/// This machine. `runtime`, unless it is empty, takes the place of the system's libstdc++.
Host this_host(const Path& runtime, const Device& gpu);

/// Adds a fault for each need of a model's compiled code that the host does not meet. The code is read, never loaded.
void check_host(const Archive& archive, const Model& model, const Host& host, VerifyReport& report);

}  // namespace pt2kit
