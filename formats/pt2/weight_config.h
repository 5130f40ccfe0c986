#pragma once

// The JSON files that describe raw storages: PyTorch's two for each model, and ours for xl weights.

#include "formats/pt2/archive.h"

namespace pt2kit {

std::string_view storage_folder(bool constants);
std::string config_entry(const std::string& model_name, bool constants);
std::string xl_config_entry(const std::string& model_name);

/// The text of the weights or the constants config of `model`. Whatever else the archive's present config says is kept.
std::string config_text(const Container& container, const Model& model, bool constants);

/// The text of pt2kit's xl config for `stored`, whose `path_name`s are storages in the xl folder. Records of the
/// present config that match no placeholder are kept. Empty if no record is left.
std::string xl_config_text(const Container& container, const Model& model, const std::vector<Weight>& stored);

}  // namespace pt2kit
