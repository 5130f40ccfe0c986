#pragma once

#include "lib/open/source.h"

namespace pt2kit {

/// Lists how two archives differ apart from their weights and stack traces. The list is empty unless both sides are
/// archives. Users' extra files are no part of a model, so a difference in them is a warning.
std::vector<std::string> graph_differences(const Source& old_side, const Source& new_side, const std::string& model,
                                           std::vector<std::string>& warnings);

}  // namespace pt2kit
