#pragma once

#include "formats/io/json.h"

namespace pt2kit {

/// The settings to which two configs give different values. Each is a phrase such as "rope_theta from 10000.0 to
/// 500000.0". Bookkeeping, and what says how the weights are stored, is in no list.
struct ConfigChanges {
  /// Settings that may change what equal weights compute. A setting that pt2kit does not know is one of these.
  std::vector<std::string> of_model;
  /// Settings that only say how to call the model, such as its special tokens.
  std::vector<std::string> of_use;
  /// Settings for training, and those that only one config has though one release of transformers wrote both.
  std::vector<std::string> others;

  std::vector<std::string> all() const;
};

ConfigChanges config_changes(const Json& before, const Json& after);

/// Whether two configs differ in more than bookkeeping and how the weights are stored, if only in what one leaves
/// unsaid.
bool have_other_content(const Json& before, const Json& after);

/// The config `after`, with what `before` says of how the weights are stored.
Json with_storage_of(const Json& before, Json after);

/// Judges the changes of a config that stays as it was, though `source` has changed it.
void judge_lost_settings(const std::string& file, const std::string& source, const ConfigChanges& changes,
                         Faults& faults, std::vector<std::string>& warnings);

}  // namespace pt2kit
