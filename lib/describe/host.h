#pragma once

#include <set>

#include "formats/pt2/archive.h"
#include "pt2kit/verify.h"

namespace pt2kit {

/// The properties of a machine that compiled code may depend on.
struct Host {
  std::string machine;
  std::string cpu_features;
  /// The versions of symbols that each of the system's libraries has.
  std::map<std::string, std::set<std::string>> library_versions;
  /// Gives the capability of the GPU that would run the code. It fails if there is no such GPU.
  std::function<int()> gpu_capability;
};

/// Describes this machine. If `runtime` is given, it replaces the system's libstdc++.
Host this_host(const Path& runtime, const Device& gpu);

/// Adds a fault for each need of a model's compiled code that the host does not meet. The code is read, never loaded.
void check_host(const Archive& archive, const Model& model, const Host& host, VerifyReport& report);

}  // namespace pt2kit
