#pragma once

#include "formats/pt2/archive.h"
#include "lib/open/location.h"

namespace pt2kit {

/// An archive or a checkpoint that is only read.
struct Source {
  std::optional<Archive> archive;
  TensorSet set;
};

/// `model` chooses within an archive or a folder of several models, and `key` within a `torch.save` file.
Source open_source(Operation& operation, Location& location, const std::string& model, const std::string& key);

/// Like `open_source`, but refuses a packed delta.
Source open_weights(Operation& operation, Location& location, const std::string& model, const std::string& key);

/// Refuses to replace a file that holds the values of the target's placeholders, as a file from `externalize --to`
/// does.
void spare_placeholder_values(const Path& output, const Target& target);

}  // namespace pt2kit
