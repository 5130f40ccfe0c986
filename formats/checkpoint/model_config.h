#pragma once

#include "formats/checkpoint/tensor_set.h"
#include "formats/io/input_files.h"
#include "formats/io/json.h"

namespace pt2kit {

inline const std::string kConfigName = "config.json";
inline const std::string kRecipeName = "recipe.yaml";

/// The config.json of a folder, or null if there is none. A config that is not valid JSON is an error, because checks
/// depend on it. Beside a checkpoint that is a single file, a config.json that describes no model is passed over.
Json read_model_config(const Path& folder, bool is_of_checkpoint, InputFiles& inputs);

/// What the config.json and the recipe.yaml of a folder say of the weights in it.
SchemeClues read_folder_clues(const Path& folder, bool is_of_checkpoint, InputFiles& inputs);

/// The config in some clues, or null.
Json model_config_of(const SchemeClues& clues);

/// The config with every dtype in it set to `dtype`, as JSON text.
std::string config_with_dtype(Json config, DType dtype);

}  // namespace pt2kit
