#pragma once

#include "formats/io/json.h"

namespace pt2kit {

/// The settings to which two configs of transformers give different values. Each is a phrase such as "rope_theta from
/// 10000.0 to 500000.0". Bookkeeping and settings for training are in neither list.
struct ConfigChanges {
  /// Settings that may change what equal weights compute. A setting that pt2kit does not know is one of these.
  std::vector<std::string> of_model;
  /// Settings that only say how to call the model, such as its special tokens.
  std::vector<std::string> of_use;
};

ConfigChanges config_changes(const Json& before, const Json& after);

}  // namespace pt2kit
