#pragma once

// A folder may hold several models: a diffusers pipeline, the modules of sentence-transformers, or a head in a file of
// its own.

#include "formats/checkpoint/checkpoint.h"

namespace pt2kit {

inline const std::string kPipelineIndexName = "model_index.json";
inline const std::string kModulesName = "modules.json";

/// Whether a file lists a folder's components. It leads a checkpoint that has no main model.
inline bool is_component_list(const Path& file) {
  return file.filename() == kPipelineIndexName || file.filename() == kModulesName;
}

/// A part of a model that diffusers or sentence-transformers lists. It need not have weights.
struct ListedPart {
  std::string folder;  // The folder is "" for the main model.
  /// The name under which a sentence-transformers model holds the part.
  std::string module = {};
  /// Whether a loader fails if the folder is missing.
  bool is_required = false;
};

std::vector<ListedPart> listed_parts(const Path& folder, const InputFiles& inputs);

/// Adds the components of a folder to `set`, which has the folder's main model if there is one.
void add_components(const Path& folder, const CheckpointOptions& options, TensorSet& set);

/// Takes the components that `is_dropped` chooses out of a set.
void drop_components(TensorSet& set, const std::function<bool(const Component&)>& is_dropped);
/// Takes out the pickled components of a folder whose other weights are safetensors. They cannot be changed by their
/// tensors, so a target keeps them as plain files.
void drop_pickled_components(TensorSet& set);

/// The names that `--model` takes for a set that has components.
std::vector<std::string> models_in(const TensorSet& set);
/// One model of a folder, as if it were a checkpoint of its own. A set with no components is returned as it is.
TensorSet model_of(TensorSet set, const std::string& model);

}  // namespace pt2kit
